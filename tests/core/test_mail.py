import pytest

from swarm_ray.core.mail import MAX_EXCHANGE_TURNS, Subscriber
from swarm_ray.utils.errors import RefusedError
from tests.core.states import claim_all_tasks, complete_task, make_state, replay_events

MEMBERS = {"frontend": {}, "api-dev": {}}


def read_mail(state, subscriber):
    if batch := state.mailboxes.get_unread_batch(subscriber):
        state.emit_event(batch.seen_event)
        return batch.text.splitlines()
    return []


def test_unknown_recipient_error_lists_valid_addresses():
    with pytest.raises(
        RefusedError, match=r'Did you mean "frontend"\? You can write to: frontend, api-dev, leader.*, page'
    ):
        make_state("page", members=MEMBERS).send_message("api-dev", "fronted", "hello")


def test_message_to_command_task_is_refused():
    with pytest.raises(RefusedError, match="has no model"):
        make_state({"name": "build", "command": "make"}).send_message("user", "build", "Use -j4.")


def test_sender_is_told_when_task_completes_without_reading_message():
    state = make_state({"name": "page", "description": "Write it."}, members=MEMBERS)
    claim_all_tasks(state)
    state.send_message("user", "page", "Use tabs.")
    read_mail(state, Subscriber("page", "page/1", ("page",)))
    state.send_message("api-dev", "page", "Use blue.")

    complete_task(state, "page")

    expected = 'The task "page" completed without reading this message from api-dev: Use blue.'
    assert [notice.text for notice in replay_events(state).notices] == [expected]
    assert read_mail(state, Subscriber("api-dev", "talk", ("api-dev",))) == [f"Message from page: {expected}"]


def test_messages_arrive_in_order_and_replay_preserves_cursor():
    state = make_state(members=MEMBERS)
    subscriber = Subscriber("frontend", "talk", ("frontend",))
    for index in range(5000):
        state.send_message("api-dev", "frontend" if index % 2 else "*", str(index))
    received = read_mail(state, subscriber)
    assert len(received) < 5000
    state = replay_events(state)
    while lines := read_mail(state, subscriber):
        received += lines
    assert [line.rpartition(" ")[2] for line in received] == [str(index) for index in range(5000)]


def test_broadcast_reaches_later_subscribers_but_not_sender():
    state = make_state(members=MEMBERS)
    state.send_message("api-dev", "*", "ids are strings")
    assert read_mail(state, Subscriber("api-dev", "one", ("api-dev",))) == []
    assert read_mail(state, Subscriber("frontend", "two", ("frontend",))) == [
        "Message from api-dev to *: ids are strings"
    ]
    assert read_mail(state, Subscriber("frontend", "three", ("frontend",), inherited_cursor_keys=("two",))) == []


def test_exchange_turn_limit_resets_when_task_completes():
    state = make_state({"name": "page", "assignee": "frontend"}, members=MEMBERS)
    for _ in range(MAX_EXCHANGE_TURNS // 2):
        state.send_message("api-dev", "frontend", "Thanks!")
        state.send_message("frontend", "api-dev", "No, thank you!")
    with pytest.raises(RefusedError, match="the exchange is over"):
        state.send_message("api-dev", "frontend", "Thanks!")
    complete_task(state, *claim_all_tasks(state))
    state.send_message("api-dev", "frontend", "About the next task")
    assert len(state.mailboxes.messages) == MAX_EXCHANGE_TURNS + 1
