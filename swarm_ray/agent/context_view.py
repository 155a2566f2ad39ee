"""The part of a transcript that is sent to the model.

The transcript is never changed. The view trims it in batches, because every change to an earlier message invalidates
the provider's prompt cache from that message on.
"""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec.structs import replace

from swarm_ray.agent.history import count_total_characters, stub_large_content, truncate_message
from swarm_ray.schema.chat import HistoryTrim, Message, Reply

INTACT_TURN_COUNT = 10
# A smaller batch is not worth a change of the prompt, even for a model that has no cache.
MIN_BATCH_CHARACTERS = 8_000
# A batch must recover the cost of rewriting the cache within this many calls. In real traces, a conversation continues
# for about twice as many, whether it has made 10 or 60. A batch that only breaks even is worse than a larger one later.
MAX_BREAK_EVEN_CALL_COUNT = 12
MIN_MESSAGE_LIMIT_CHARACTERS = 1_500
# A compaction that keeps this fraction of the view, or more, counts as a failure.
MAX_COMPACTED_RATIO = 0.95


class ContextView:
    """A trimmed view of the append-only list `transcript`.

    The message at `initial_prompt_index` is never removed. The view starts with the trim that the transcript's last
    reply has recorded, so that a resumed conversation sends the same prefix as before.
    """

    def __init__(self, transcript: Sequence[Message], initial_prompt_index: int) -> None:
        self._transcript = transcript
        self._initial_prompt_index = initial_prompt_index
        self._apply_trim(self._restore_trim())

    def get_messages(self) -> list[Message]:
        return [*self._prefix, *self._transcript[self._prefix_end :]]

    def record_trim(self, reply: Reply) -> Reply:
        """Return `reply` with the current trim. `reply` must be the next message appended to the transcript."""
        return replace(reply, trim=self._trim.shift_indexes(-len(self._transcript))) if self._prefix_end else reply

    def trim_history_if_cheaper(self, cache_miss_penalty: float) -> bool:
        """Stub all turns before the last `INTACT_TURN_COUNT`, if that is expected to reduce cost.

        Return whether the view was trimmed. `cache_miss_penalty` is the extra cost of writing a token to the cache, as
        a multiple of the cost of reading it.
        """
        start_index = self._trim.stub_end
        turn_indexes = self._list_turn_indexes(start_index)
        if len(turn_indexes) <= INTACT_TURN_COUNT:
            return False
        end_index = turn_indexes[-INTACT_TURN_COUNT]
        batch = self._transcript[start_index:end_index]
        saved_size = count_total_characters(batch) - count_total_characters(stub_large_content(batch))
        if saved_size < MIN_BATCH_CHARACTERS:
            return False
        # The last turn is not in the cache yet, so it is written in either case.
        rewritten_size = count_total_characters(self._transcript[start_index : turn_indexes[-1]]) - saved_size
        if saved_size * MAX_BREAK_EVEN_CALL_COUNT < rewritten_size * cache_miss_penalty:
            return False
        self._apply_trim(replace(self._trim, stub_end=end_index))
        return True

    def compact_history(self, target_ratio: float) -> bool:
        """Reduce the view to about `target_ratio` of its size. Return False if it cannot be reduced.

        Turns are stubbed first and then removed, oldest first. The initial prompt and the last turn may be truncated.
        """
        original_size = count_total_characters(self.get_messages())
        target_size = original_size * target_ratio
        trims = [self._trim]
        trims += [replace(self._trim, stub_end=index) for index in self._list_turn_indexes(self._trim.stub_end + 1)]
        stubbed_trim = trims[-1]
        drop_indexes = [self._initial_prompt_index, *self._list_turn_indexes(self._initial_prompt_index)]
        trims += [
            replace(stubbed_trim, drop_end=index, stub_end=max(index, stubbed_trim.stub_end))
            for index in drop_indexes
            if index > stubbed_trim.drop_end
        ]
        trim_index = bisect_left(trims, True, key=lambda trim: self._measure_trim(trim) <= target_size)
        if trim_index < len(trims):
            trim = trims[trim_index]
        else:
            limit = max(MIN_MESSAGE_LIMIT_CHARACTERS, int(target_size / len(self._build_messages(trims[-1]))))
            trim = replace(trims[-1], truncate_end=len(self._transcript), character_limit=limit)
        if self._measure_trim(trim) >= original_size * MAX_COMPACTED_RATIO:
            return False
        self._apply_trim(trim)
        return True

    def _restore_trim(self) -> HistoryTrim:
        for index in reversed(self._list_turn_indexes(0)):
            if isinstance(reply := self._transcript[index], Reply) and reply.trim:
                trim = reply.trim.shift_indexes(index)
                # An earlier conversation that has lost its first turns is removed whole.
                drop_end = max(trim.drop_end, self._initial_prompt_index) if trim.drop_end > 0 else 0
                return HistoryTrim(
                    drop_end, max(trim.stub_end, drop_end), max(trim.truncate_end, 0), trim.character_limit
                )
        return HistoryTrim()

    def _apply_trim(self, trim: HistoryTrim) -> None:
        self._trim = trim
        self._prefix_end = max(trim.stub_end, trim.truncate_end)
        self._prefix = self._build_messages(trim, self._prefix_end)

    def _measure_trim(self, trim: HistoryTrim) -> int:
        return count_total_characters(self._build_messages(trim))

    def _build_messages(self, trim: HistoryTrim, end_index: int | None = None) -> list[Message]:
        """Return `transcript[:end_index]` with `trim` applied."""
        transcript = self._transcript
        stubbed_messages = stub_large_content(transcript[trim.drop_end : trim.stub_end])
        indexed_messages = list(enumerate([*stubbed_messages, *transcript[trim.stub_end : end_index]], trim.drop_end))
        if self._initial_prompt_index < trim.drop_end:
            indexed_messages.insert(0, (self._initial_prompt_index, transcript[self._initial_prompt_index]))
        return [
            truncate_message(message, trim.character_limit) if index < trim.truncate_end else message
            for index, message in indexed_messages
        ]

    def _list_turn_indexes(self, start_index: int) -> list[int]:
        """Return the index of each reply from `start_index` on."""
        messages = self._transcript[start_index:]
        return [index for index, message in enumerate(messages, start_index) if isinstance(message, Reply)]
