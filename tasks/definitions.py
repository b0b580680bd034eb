def is_definition(spec):
    return False


def is_definition_file(path):
    return False
