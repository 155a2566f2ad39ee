"""Mailboxes and shared notes.

Messages are stored per address and never consumed: each subscriber has its own cursor in each address. A task's new
conversation, or a task that starts after a broadcast, therefore still receives them.
"""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from swarm_ray.schema import events as ev
from swarm_ray.utils.errors import RefusedError

BROADCAST_ADDRESS = "*"
USER_ADDRESS = "user"
MAX_MESSAGE_CHARACTERS = 8_000
MAX_BATCH_CHARACTERS = 16_000
MAX_EXCHANGE_TURNS = 20
MAX_NOTE_COUNT = 200


class Subscriber(Struct, frozen=True):
    """A reader of mail, which sends its own messages as `name`.

    Its cursors are stored under `cursor_key`. Messages read under `inherited_cursor_keys` also count as read. It does
    not receive its own messages to `group_addresses`.
    """

    name: str
    cursor_key: str
    direct_addresses: tuple[str, ...]
    group_addresses: tuple[str, ...] = (BROADCAST_ADDRESS,)
    inherited_cursor_keys: tuple[str, ...] = ()


class MailBatch(Struct, frozen=True):
    """Unread messages as prompt `text`, and the event to emit to mark them as read."""

    text: str
    seen_event: ev.Seen


class Mailboxes:
    """The messages, read cursors and shared notes of a run."""

    def __init__(self, emit: ev.EventEmitter) -> None:
        self.messages: list[ev.Sent] = []
        self.notes: list[ev.Noted] = []
        self.sent_keys: set[str] = set()
        self._indexes_by_address: dict[str, list[int]] = defaultdict(list)
        self._cursors: dict[tuple[str, str], int] = {}
        # For each pair of correspondents: the last sender, and the number of turns taken.
        self._exchanges: dict[frozenset[str], tuple[str, int]] = {}
        self._emit = emit

    def send_message(self, sender: str, to: str, text: str, via: str = "", key: str = "") -> None:
        """Send `text` to the address `to`.

        Raises `RefusedError` if `text` is empty or too long, or if two agents have taken `MAX_EXCHANGE_TURNS` turns.
        """
        _validate_text_length(text)
        last_sender, turn_count = self._exchanges.get(frozenset((sender, to)), ("", 0))
        if turn_count >= MAX_EXCHANGE_TURNS and last_sender != sender and USER_ADDRESS not in (sender, to):
            raise RefusedError(
                f"You and {to} have taken {MAX_EXCHANGE_TURNS} turns, so the exchange is over. Go on with your work."
            )
        self._emit(ev.Sent(to, text, via, key, by=sender))

    def add_note(self, author: str, text: str) -> None:
        """Add a shared note unless it is a duplicate. Only the user may exceed `MAX_NOTE_COUNT`."""
        _validate_text_length(text)
        if len(self.notes) >= MAX_NOTE_COUNT and author != USER_ADDRESS:
            raise RefusedError(f"The shared notes are full ({MAX_NOTE_COUNT}).")
        if all(note.text != text for note in self.notes):
            self._emit(ev.Noted(text, by=author))

    def has_unread_direct_mail(self, subscriber: Subscriber) -> bool:
        """Return whether any of the direct addresses of `subscriber` has an unread message."""
        return any(
            self._get_cursor(subscriber, address) < len(self._indexes_by_address.get(address, ()))
            for address in subscriber.direct_addresses
        )

    def get_unread_direct_mail(self, subscriber: Subscriber) -> tuple[list[ev.Sent], int]:
        """Return the unread messages to `subscriber.name`, and the cursor position after them."""
        indexes = self._indexes_by_address[subscriber.name]
        return [self.messages[index] for index in indexes[self._get_cursor(subscriber, subscriber.name) :]], len(
            indexes
        )

    def list_unread_messages(self, address: str) -> list[ev.Sent]:
        """Return the messages to `address` that no subscriber has read."""
        if not (indexes := self._indexes_by_address.get(address)):
            return []
        read_count = max((count for (_, name), count in self._cursors.items() if name == address), default=0)
        return [self.messages[index] for index in indexes[read_count:]]

    def get_senders(self, subscriber: Subscriber, since: int) -> set[str]:
        """Return the senders of the messages to `subscriber.name` that it has read, from position `since` on."""
        return {
            self.messages[index].by
            for index in self._indexes_by_address[subscriber.name][
                since : self._get_cursor(subscriber, subscriber.name)
            ]
        }

    def advance_cursor(self, subscriber: Subscriber, count: int) -> None:
        """Mark at least the first `count` messages to `subscriber.name` as read."""
        if count > self._get_cursor(subscriber, subscriber.name):
            self._emit(ev.Seen(subscriber.cursor_key, {subscriber.name: count}, by=subscriber.name))

    def is_reply_pending(self, name: str, other: str) -> bool:
        """Return whether `name` has sent no message to `other` since the last message from `other` to `name`."""
        return self._exchanges.get(frozenset((name, other)), (other,))[0] == other

    def get_unread_batch(self, subscriber: Subscriber) -> MailBatch | None:
        """Return the oldest unread messages in order, up to about `MAX_BATCH_CHARACTERS`, or None if there are none."""
        cursors = {
            address: self._get_cursor(subscriber, address)
            for address in subscriber.direct_addresses + subscriber.group_addresses
        }
        indexes = sorted(
            index for address, cursor in cursors.items() for index in self._indexes_by_address.get(address, ())[cursor:]
        )
        lines: list[str] = []
        character_count = 0
        for index in indexes:
            message = self.messages[index]
            if character_count >= MAX_BATCH_CHARACTERS:
                break
            cursors[message.to] += 1
            if message.by != subscriber.name or message.to in subscriber.direct_addresses:
                recipient = "" if message.to == subscriber.name else f" to {message.to}"
                lines.append(f"Message from {message.by}{recipient}: {message.text}")
                character_count += len(lines[-1])
        counts = {address: cursor for address, cursor in cursors.items() if cursor}
        return (
            MailBatch("\n".join(lines), ev.Seen(subscriber.cursor_key, counts, by=subscriber.name)) if lines else None
        )

    def reset_exchanges(self, names: Sequence[str | None]) -> None:
        """Reset the turn counts that involve `names`, since a completed task shows that they made progress."""
        if self._exchanges:
            self._exchanges = {pair: exchange for pair, exchange in self._exchanges.items() if pair.isdisjoint(names)}

    def apply_event(self, event: ev.MailEvent) -> None:
        match event:
            case ev.Sent():
                self._indexes_by_address[event.to].append(len(self.messages))
                self.messages.append(event)
                if event.key:
                    self.sent_keys.add(event.key)
                pair = frozenset((event.by, event.to))
                last_sender, turn_count = self._exchanges.get(pair, ("", 0))
                self._exchanges[pair] = (event.by, turn_count if last_sender == event.by else turn_count + 1)
            case ev.Seen():
                self._cursors |= {(event.reader, address): count for address, count in event.counts.items()}
            case ev.Noted():
                self.notes.append(event)

    def _get_cursor(self, subscriber: Subscriber, address: str) -> int:
        keys: Sequence[str] = (subscriber.cursor_key, *subscriber.inherited_cursor_keys)
        return max(self._cursors.get((key, address), 0) for key in keys)


def _validate_text_length(text: str) -> None:
    if not text.strip():
        raise RefusedError("The text is empty.")
    if len(text) > MAX_MESSAGE_CHARACTERS:
        raise RefusedError(
            f"The text has {len(text):,} characters and the limit is {MAX_MESSAGE_CHARACTERS:,}. "
            "Put long text in a file."
        )
