import contextlib


def resolve(w):
    return w


def publishing(*a):
    return contextlib.nullcontext()


def start(*a):
    return []


conclude = links = start
