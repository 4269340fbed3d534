def activate(values):
    return values.relu()
