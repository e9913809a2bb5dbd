def render(*a):
    return ""
