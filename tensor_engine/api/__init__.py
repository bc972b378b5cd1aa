"""The public functions. They turn paths and arguments into the objects of the layers below."""
