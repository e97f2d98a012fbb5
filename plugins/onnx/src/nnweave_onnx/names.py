"""How types and dimensions are spelt. A warm load reads these without the importer."""

_SPELLINGS = {"float32": "float", "float64": "double", "object": "string"}


def type_string(element: str) -> str:
    """As the standard writes a tensor of one of NumPy's types."""
    return f"tensor({_SPELLINGS.get(element, element.replace('_', ''))})"


def unnamed_size(tensor: str, axis: int) -> str:
    """A name for a dynamic dimension that the file leaves without one."""
    return f"{tensor}.{axis}"
