"""The sentence under each field of a model, for the reference and the JSON Schemas.

pydantic can collect them too, but would parse the models' source at the start of every command.
"""

import ast
import inspect
from functools import cache
from itertools import pairwise

from ismstream.config.values import Section


@cache
def descriptions(section: type[Section]) -> dict[str, str]:
    """By key, those of its base classes included."""
    found = {}
    for base in (base for base in reversed(section.__mro__) if issubclass(base, Section)):
        [definition] = ast.parse(inspect.getsource(base)).body
        for pair in pairwise(ast.iter_child_nodes(definition)):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[section.model_fields[name].alias or name] = " ".join(text.split())
    return found
