"""Where in a family of classes something was defined. A promise about a method ends where the method is redefined."""


def is_built_in(cls: type) -> bool:
    """Whether the class is a part of nnet, and not a user's."""
    return cls.__module__.startswith("nnet.")


def defining_class(cls: type, attribute: str) -> type:
    """The class from which `cls` gets an attribute, or `object` if it has none."""
    return next((ancestor for ancestor in cls.__mro__ if attribute in vars(ancestor)), object)


def still_describes(cls: type, promise: str, *methods: str) -> bool:
    """Whether none of the methods has been redefined below the class that set the attribute `promise`."""
    promiser = defining_class(cls, promise)
    return all(issubclass(promiser, defining_class(cls, method)) for method in methods)


def is_older(cls: type, attribute: str, than: str) -> bool:
    """Whether `cls` finds the attribute further up among its ancestors than it finds `than`."""
    order = cls.__mro__
    return order.index(defining_class(cls, attribute)) > order.index(defining_class(cls, than))


def replaces(cls: type, attribute: str) -> bool:
    """Whether one of its parents has the attribute, and `cls` has it from elsewhere."""
    return any(
        defining_class(parent, attribute) not in (object, defining_class(cls, attribute)) for parent in cls.__bases__
    )
