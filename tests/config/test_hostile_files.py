import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.config.document import MAX_VALUES
from moorage.config.load import MAX_BYTES, ConfigError, check, load_policy, read_config
from moorage.config.names import MAX_QUEUE_DEPTH
from moorage.config.problems import MAX_PROBLEMS
from moorage.config.rules import MAX_RULES
from moorage.config.section import MAX_ENTRIES
from tests.config.support.builders import queues_of, text_of
from tests.support import PROJECT

EXAMPLE = (PROJECT / "examples/queues.yaml").read_text()


def chain(levels):
    return "{name: q, queues: [" * levels + "]}" * levels


def laughs(item):
    return "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {item.replace('X', f'*a{n}')}\n" for n in range(300))


REFUSED = {
    "unclosed bracket": ("partitions:\n  - queues: [\n", 2, "not YAML"),
    "tab": ("partitions:\n\t- name: a\n", 2, "not tabs"),
    "pasted space": ("partitions:\n  - name:\u00a0a\n    queues: []\n", 3, "non-breaking"),
    "pasted fence": ("```yaml\npartitions: []\n```\n", 1, "Markdown"),
    "bare star": ("partitions:\n  - submitacl: *\n", 2, "put a star in quotes"),
    "control character": ("partitions:\n  - name: \x00\n", 2, "control characters"),
    "half a character": ("\n\npartitions: \ud800", 3, "UTF-8"),
    "deep brackets": ("\n" + "[" * 1_000_000, 2, "nest"),
    "deep dashes": ("- " * 1_000_000, 1, "nested more than"),
    "deep by aliases": (laughs("[X]"), 219, "nested more than"),
    "alias bomb": (laughs("[X, X, X, X, X, X, X, X, X]"), 7, "counting each alias in full"),
    "merge bomb": (laughs("{<<: [X, X, X, X, X, X, X, X, X]}"), 7, "counting each alias in full"),
    "long text by aliases": (f"a: &a {'x' * 1_000_000}\nb: [{'*a,' * 100}]", 2, "counting each alias in full"),
    "recursive alias": ("a: &a [x]\npartitions: &a [*a]", 2, "needs an anchor that ends before it"),
    "merge of text": ("<<: words", 1, "merges mappings only"),
    "list as a key": ("[a]: b", 1, "a key must be plain text"),
    "many values": ("[" + "1," * MAX_VALUES + "]", 1, "more than 500,000 values"),
    "huge": ("#" * (MAX_BYTES + 1), 1, "at most 8 MiB"),
    "deep queues": (text_of(chain(MAX_QUEUE_DEPTH + 1)), 1, "at most 100 levels"),
    "many rules": (text_of(partition=f"placementrules: [{'{name: user},' * (MAX_RULES + 1)}]"), 1, "at most 1,000"),
    "many properties": (
        text_of(root=f"properties: {{{','.join(f'k{n}: v' for n in range(MAX_ENTRIES + 1))}}}"),
        1,
        "at most 256 entries",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_malformed_or_oversized_file_is_refused_with_its_place(name):
    text, line, words = REFUSED[name]
    with pytest.raises(ConfigError) as raised:
        load_policy(text)
    [problem] = raised.value.problems
    assert words in problem.message
    assert problem.line == line


def test_the_deepest_allowed_tree_loads():
    assert len(queues_of(chain(MAX_QUEUE_DEPTH))) == MAX_QUEUE_DEPTH + 1


def test_a_flood_of_errors_is_cut_short():
    problems = check("".join(f"key{n}: v\n" for n in range(5 * MAX_PROBLEMS)))
    assert len(problems) == MAX_PROBLEMS + 1
    assert "fix these errors first" in problems[-1].message


def test_a_flood_of_warnings_is_cut_short():
    queues = ",".join(f"{{name: q{n}, properties: {{colour: red}}}}" for n in range(2 * MAX_PROBLEMS))
    assert [problem.severity for problem in check(text_of(queues))] == ["warning"] * MAX_PROBLEMS


def test_a_python_tag_builds_nothing(tmp_path):
    witness = tmp_path / "made"
    assert check(f"partitions: !!python/object/apply:os.mkdir ['{witness}']")[0].severity == "error"
    assert not witness.exists()


@pytest.mark.parametrize(
    ("data", "words"), [(b"\n# caf\xe9\n", "line 2: the file is not UTF-8"), (b"#" * (MAX_BYTES + 1), "at most 8 MiB")],
    ids=["latin-1", "huge"],
)  # fmt: skip
def test_an_unreadable_file_is_refused_by_name(tmp_path, data, words):
    (tmp_path / "queues.yaml").write_bytes(data)
    with pytest.raises(ConfigError, match=f"queues.yaml.*{words}"):
        read_config(tmp_path / "queues.yaml")


@given(st.integers(0, len(EXAMPLE)), st.integers(0, 30), st.text("-:[]{}&*!<'\" \n\tab1", max_size=6))
def test_check_and_load_agree_on_any_edit(start, length, typed):
    text = EXAMPLE[:start] + typed + EXAMPLE[start + length :]
    errors = [problem for problem in check(text) if problem.severity == "error"]
    try:
        load_policy(text)
    except ConfigError as error:
        assert error.problems == errors != []
    else:
        assert errors == []
