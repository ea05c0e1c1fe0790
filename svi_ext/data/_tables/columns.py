"""Decide what each column holds: by the user's word, then its name, then its cells or place."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from svi_ext.data._spelling import MISSING, TRUTH, is_number
from svi_ext.data._tables.table import Table

Choices = Mapping[str, Sequence[str | int]]

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "va"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "te"), "test"),
}

# Patterns for a name in lower case and without punctuation. A later one counts only if no column
# matches an earlier one: y is the label, unless another column is called so.
_NAMES = {
    "id": ("id|(node|vertex)(id|idx|index)?", "(paper|user|doc|item|u)id|(node)?(name|key)|paper"),
    "label": (
        "(node|class)?labels?|class|category|target",
        "y|(class|label)(name|id)|subject|topic",
    ),
    "split": ("(data)?split|(sub)?set|partition",),
    "train": ("(is)?train(ing)?(mask)?",),
    "val": ("(is)?val(id|idation)?mask|isval(id|idation)?|val|valid|validation",),
    "test": ("(is)?test(mask)?",),
    "source": ("(source|src|from|citing|start)(node|paper)?(id)?|u|(node|id)1",),
    "target": ("(target|tgt|dst|dest|destination|to|cited|end)(node|paper)?(id)?|v|(node|id)2",),
}
NODE_ROLES = ("id", "label", "split")
EDGE_ROLES = ("source", "target")
MASK_ROLES = ("train", "val", "test")
_ROW_INDEX = re.compile(r"unnamed\d+|index|idx|level0|row(names?|id|number)?")
_QUANTITY = re.compile(r"\W*\d")


@dataclass(frozen=True)
class NodeColumns:
    roles: dict[str, int]  # id and label, and perhaps split or the three masks.
    features: list[int]
    id_is_assumed: bool


def option(choice: str) -> str:
    return f"pass --columns {choice} (columns= in Python)"


def name_test(roles: Sequence[str], choices: Choices) -> Callable[[str], bool]:
    """Tells whether a cell is the name of a column in one of these roles."""
    pattern = re.compile("|".join(pattern for role in roles for pattern in _NAMES[role]))
    chosen = {str(name).casefold() for role in roles for name in choices.get(role, ())}
    return lambda cell: (
        not is_number(cell) and (cell.casefold() in chosen or bool(pattern.fullmatch(_plain(cell))))
    )


def find_node_columns(table: Table, choices: Choices) -> NodeColumns:
    ignored = [_locate(table, choice) for choice in choices.get("ignore", ())]
    free = [column for column in _filled_columns(table) if column not in ignored]
    roles = _claim(table, NODE_ROLES, choices, free)
    masks = [table.name(c) for role in MASK_ROLES for c in _named(table, role, free)[:1]]
    # One column called "val" or "test" may well be a feature, unlike "test_mask" or "is_test".
    if "split" not in roles and (len(masks) > 1 or re.search("^is|mask$", _plain("".join(masks)))):
        roles |= _claim(table, MASK_ROLES, {}, free)

    id_is_assumed = "id" not in roles
    if id_is_assumed:
        if not free:
            raise ValueError(f"{table.path}: needs an id column and a label column")
        roles["id"] = free.pop(0)
    free = [column for column in free if not _is_row_index(table, column)]
    texts = [column for column in free if _holds_text(table, column)]
    for column in texts:
        words = {cell.casefold() for cell in table.sample(column)} - MISSING
        if (
            "split" not in roles
            and "train" in map(SPLIT_WORDS.get, words)
            and (sum(word in SPLIT_WORDS for word in words) > 1)
        ):
            roles["split"] = column
    free, texts = ([c for c in part if c != roles.get("split")] for part in (free, texts))
    if "label" not in roles:
        roles["label"] = _unnamed_label(table, free, texts)

    features = [column for column in free if column not in (*texts, roles["label"])]
    if dropped := [column for column in texts if column != roles["label"]]:
        table.warn(f"ignoring the text in {table.describe(*dropped)}: features are numbers")
    if leaks := [c for c in features if re.match("label|class", _plain(table.name(c)))]:
        table.warn(
            f"using {table.describe(*leaks)} as features; if that gives the label away, "
            + option("ignore=NAME"),
        )
    table.notes += [
        f"{role} from {table.describe(roles[role])}" for role in _NAMES if role in roles
    ]
    if features:
        table.notes.append(f"{len(features):,} feature(s) from {table.describe(*features)}")
    if unused := sorted(set(_filled_columns(table)) - {*roles.values(), *features}):
        table.notes.append(f"left out {table.describe(*unused)}")
    return NodeColumns(roles, features, id_is_assumed)


def find_edge_columns(table: Table, choices: Choices) -> tuple[int, int]:
    free = _filled_columns(table)
    roles = _claim(table, EDGE_ROLES, choices, free)
    free = [column for column in free if not _is_row_index(table, column)]
    open_roles = [role for role in EDGE_ROLES if role not in roles]
    if len(free) < len(open_roles):
        raise ValueError(f"{table.path}: needs two columns, the ids of a source and a target")
    # Weights follow the ends. But a row number precedes them, and a matrix is no list of edges.
    if len(free) > len(open_roles) > 0 and (
        roles or len(free) > 4 or _counts_rows(table.text(free[0]))
    ):
        raise ValueError(
            f"{table.path}: expected one edge in each row, but cannot tell its ends among "
            f"{table.describe(*free)}; {option('source=COLUMN,target=COLUMN')}"
        )
    roles |= {role: free.pop(0) for role in open_roles}
    if free:
        table.warn(f"ignoring {table.describe(*free)}: every edge has weight 1")
    source, target = roles["source"], roles["target"]
    table.notes.append(f"edges go from {table.describe(source)} to {table.describe(target)}")
    return source, target


def _claim(table: Table, roles: Sequence[str], choices: Choices, free: list[int]) -> dict[str, int]:
    """The columns that are chosen or named for these roles. They are removed from ``free``."""
    claimed = {}
    for role in sorted(roles, key=lambda role: role not in choices):
        found = [_locate(table, choice) for choice in choices.get(role, ())]
        found = found or _named(table, role, free)
        if len(found) > 1:
            raise ValueError(
                f"{table.path}: any of {table.describe(*found)} could be the {role}; "
                + option(f"{role}=COLUMN,ignore=COLUMN" if role in NODE_ROLES else f"{role}=COLUMN")
            )
        for column in found:
            if column not in free:
                raise ValueError(f"{table.path}: {table.describe(column)} is empty or chosen twice")
            free.remove(column)
            claimed[role] = column
    return claimed


def _named(table: Table, role: str, columns: list[int]) -> list[int]:
    names = {column: _plain(table.name(column)) for column in columns}
    for pattern in _NAMES[role]:
        if found := [column for column, name in names.items() if re.fullmatch(pattern, name)]:
            return found
    return []


def _locate(table: Table, choice: str | int) -> int:
    """A column by its name, or else by its number from 1."""
    names = [name.casefold() for name in table.names]
    if isinstance(choice, str) and names.count(choice.casefold()) == 1:
        return names.index(choice.casefold())
    if str(choice).isdecimal() and 1 <= int(choice) <= table.width:
        return int(choice) - 1
    columns = table.describe(*range(table.width))
    raise ValueError(f"{table.path}: no single column is {choice!r}; it has {columns}")


def _unnamed_label(table: Table, free: list[int], texts: list[int]) -> int:
    if free and all(not table.name(c) or is_number(table.name(c)) for c in free):
        if len(texts) == 1:
            return texts[0]
        # Binary features after a first column of other numbers: the label may well come first.
        binary = [set(table.sample(column)) <= {"0", "1"} for column in free]
        if not texts and (len(free) < 3 or binary[0] or not all(binary[1:])):
            return free[-1]
    raise ValueError(
        f"{table.path}: cannot tell which of {table.describe(*range(table.width))} holds the "
        f"labels; call it 'label' in a header, or {option('label=COLUMN')}"
    )


def _filled_columns(table: Table) -> list[int]:
    return [column for column in range(table.width) if table.name(column) or table.sample(column)]


def _is_row_index(table: Table, column: int) -> bool:
    name = table.name(column)
    return bool(_ROW_INDEX.fullmatch(_plain(name)) or (table.names and column == 0 and not name))


def _counts_rows(cells: list[str]) -> bool:
    return any(cells == [str(n + first) for n in range(len(cells))] for first in (0, 1))


def _holds_text(table: Table, column: int) -> bool:
    """Mostly words. A column of numbers with a fault or a unit must not be dropped as text."""
    cells = {cell.casefold() for cell in table.sample(column)} - MISSING - TRUTH.keys()
    return sum(not _QUANTITY.match(cell) for cell in cells - {"inf", "-inf"}) > 2 * len(cells) / 3


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
