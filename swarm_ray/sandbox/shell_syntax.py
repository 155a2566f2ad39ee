"""Splitting a shell script into blocks and statements."""

from dataclasses import dataclass

from tree_sitter import Node

from swarm_ray.sandbox.shell_grammar import SKIPPED_TYPES, iter_descendants, parse_script

_BLOCK_TYPES = {
    "program",
    "subshell",
    "compound_statement",
    "command_substitution",
    "do_group",
    "if_statement",
    "elif_clause",
    "else_clause",
    "while_statement",
    "case_item",
}
_SEQUENCE_TYPES = {"list", "pipeline", "negated_command", "redirected_statement", "heredoc_redirect"}
_SIMPLE_COMMAND_TYPES = {
    "command",
    "test_command",
    "declaration_command",
    "unset_command",
    "variable_assignment",
    "variable_assignments",
}
_STATEMENT_TYPES = {
    *_SEQUENCE_TYPES,
    *_SIMPLE_COMMAND_TYPES,
    "subshell",
    "compound_statement",
    "if_statement",
    "while_statement",
    "for_statement",
    "c_style_for_statement",
    "case_statement",
    "function_definition",
}


@dataclass(frozen=True)
class Statement:
    """A statement, or a part of one, as a flat sequence of commands, redirections and operators.

    It is flat because the grammar does not follow the shell's precedence around redirections and here-documents.
    """

    nodes: tuple[Node, ...]
    is_background: bool = False

    @property
    def start_byte(self) -> int:
        return self.nodes[0].start_byte

    @property
    def end_byte(self) -> int:
        """The end of the statement, excluding the body of a trailing here-document."""
        return self.nodes[-1].end_byte

    @property
    def is_negated(self) -> bool:
        return self.nodes[0].type == "!"

    @property
    def command_name(self) -> str:
        """The name of the first command, or "" if that is not a simple command."""
        name = self.nodes[0].child_by_field_name("name") if self.nodes[0].type == "command" else None
        return _get_text(name) if name else ""

    @property
    def is_jump(self) -> bool:
        """Whether it is `exit`, `return`, `break` or `continue`, or a brace group that ends with one."""
        if self.nodes[0].type == "compound_statement" and (statements := _list_statements(self.nodes[0])):
            return statements[-1].is_jump
        return self.command_name in ("exit", "return", "break", "continue")

    def split_on_operators(self, *operators: str) -> list[Statement]:
        parts: list[list[Node]] = [[]]
        for node in self.nodes:
            if node.type in operators:
                parts.append([])
            else:
                parts[-1].append(node)
        return [Statement(tuple(part)) for part in parts if part]

    def is_variable_expanded_first(self, variable_name: str) -> bool:
        """Return whether the first command that the statement runs expands the variable `variable_name`."""
        node = next(node for node in self.nodes if node.is_named)
        if node.type in _BLOCK_TYPES and (statements := _list_statements(node)):
            return statements[0].is_variable_expanded_first(variable_name)
        if node.type == "function_definition":
            return False
        operands = node.children_by_field_name("value") if node.type in ("case_statement", "for_statement") else [node]
        return any(
            descendant.type.endswith("variable_name") and _get_text(descendant) == variable_name
            for operand in operands
            for descendant in iter_descendants(operand)
        )


@dataclass(frozen=True)
class Block:
    """Statements that run in sequence: the script, or a body, subshell or command substitution in it."""

    statements: list[Statement]
    is_top_level: bool


def parse_blocks(script: bytes) -> list[Block] | None:
    """Return the blocks of `script`, outermost first, or None if the grammar rejects it."""
    if (root := parse_script(script)) is None:
        return None
    return [
        Block(_list_statements(node), is_top_level=node == root)
        for node in iter_descendants(root)
        if node.type in _BLOCK_TYPES
    ]


def _list_statements(block: Node) -> list[Statement]:
    if block.children and block.children[0].type == "((":
        return []
    return [
        Statement(_flatten_statement(child), is_background=bool(child.next_sibling and child.next_sibling.type == "&"))
        for child in block.children
        if child.type in _STATEMENT_TYPES
    ]


def _flatten_statement(statement: Node) -> tuple[Node, ...]:
    nodes = []
    stack = [statement]
    while stack:
        node = stack.pop()
        if node.type in _SEQUENCE_TYPES:
            stack += reversed(node.children)
        elif node.type not in SKIPPED_TYPES:
            nodes.append(node)
    return tuple(nodes)


def _get_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")
