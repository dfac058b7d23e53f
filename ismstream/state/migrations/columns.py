from typing import Any

import sqlalchemy as sa


def columns(type_: Any, names: str, **options: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, type_, **options) for name in names.split()]
