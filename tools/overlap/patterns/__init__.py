"""The patterns that hotloop ships, each a task file. Every rank multiplies an m x k matrix by a k x n one."""
