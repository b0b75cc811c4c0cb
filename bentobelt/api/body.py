"""What the body of every request has."""

from bentobelt.generation.options import Name
from bentobelt.generation.validation import Fields


class Body(Fields):
    model: Name | None = None
