import pytest

from ismstream.model.errors import Misconfigured
from ismstream.model.sqltext import PARAM, bind, without_tail


@pytest.mark.parametrize(
    ("dialect", "text", "expected", "parameters"),
    [
        ("postgresql", "a > #STARTSEQ# and d = '#DATE#';", "a > ? and d = ?", [5, "'; --"]),
        ("postgresql", "from t_#TABLE_NAME# /* #DATE# */ x -- #DATE#", "from t_2024   x", []),
        ("postgresql", "'it''s #1#' || E'\\'' || #date#", "'it''s #1#' || E'\\'' || ?", ["'; --"]),
        ("postgresql", "a #> b # 1 = #STARTSEQ#", "a #> b # 1 = ?", [5]),
        ("mysql", "'a\\'b' # it's a note\n#STARTSEQ#--1", "'a\\'b'  \n?--1", [5]),
    ],
)
def test_placeholders_become_parameters(dialect, text, expected, parameters):
    sql, bound = bind(text, dialect, {"STARTSEQ": 5, "DATE": "'; --", "TABLE_NAME": "2024"})
    assert (sql.replace(PARAM, "?"), bound) == (expected, parameters)


@pytest.mark.parametrize("name", ["t; drop table t", "a b", "t--", '"t"', ""])
def test_only_a_plain_name_is_spliced(name):
    with pytest.raises(Misconfigured):
        bind("select * from #TABLE_NAME#", "sqlite", {"TABLE_NAME": name})


@pytest.mark.parametrize(
    ("kept", "tail", "limited"),
    [
        ("select * from t ", "ORDER /* c */ BY a desc;", False),
        ("select rank() over (order by a), 'limit 1' from (select * from t limit 5) x", " ; ", False),
        ("select t.limit from t ", "order by 1 fetch first 5 rows only", True),
        ("select distinct on (a) * from t order by a, b desc", "", False),
    ],
)
def test_only_the_outermost_tail_is_cut(kept, tail, limited):
    assert without_tail(kept + tail, "postgresql") == (kept, limited)
