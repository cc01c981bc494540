"""The errors of the schema layer."""


class SchemaError(RuntimeError, ValueError):
    """A schema, or a declaration built on one, is malformed."""


class VariantError(AssertionError, ValueError):
    """A variant cannot be derived from the given operator."""


def check_identifier(text: str, role: str) -> None:
    """Names end up in generated bindings, so only ASCII identifiers are allowed."""
    if not (text.isascii() and text.isidentifier()):
        raise SchemaError(f"expected an ASCII identifier as {role}, found {text!r}")
