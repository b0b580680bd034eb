"""The figures in docs/megakernel.md, and the two modules that they are taken on."""
