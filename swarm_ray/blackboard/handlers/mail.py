"""Requests that send, await and acknowledge mail and notes."""

from collections.abc import Sequence
from contextlib import suppress

from swarm_ray.blackboard.handlers.base import ANY_ROLE, HandlerGroup, Permission, override_permission
from swarm_ray.core.mail import BROADCAST_ADDRESS, MAX_MESSAGE_CHARACTERS, USER_ADDRESS, Subscriber
from swarm_ray.core.permissions import is_relay_required
from swarm_ray.core.state import ROLE_NAMES
from swarm_ray.schema import events as ev
from swarm_ray.utils.errors import RefusedError
from swarm_ray.utils.text import truncate_middle

_PERMANENT_ADDRESSES = (*ROLE_NAMES, BROADCAST_ADDRESS, USER_ADDRESS)
_MAX_REPLY_CHARACTERS = MAX_MESSAGE_CHARACTERS - 100  # Allows for the truncation marker.


def make_role_subscriber(role: str) -> Subscriber:
    """Return the subscriber that reads the mail addressed to `role`."""
    return Subscriber(role, role, (role,))


class MailHandlers(HandlerGroup):
    group_name = "mail"
    permission = ANY_ROLE

    async def send_mail(self, sender: str, recipient: str, text: str, key: str = "") -> None:
        """Send a message. If the PM must relay the message, relay it and record a breach notice.

        A repeated `key` sends nothing. Raises `RefusedError` if `recipient` is unknown or is a completed task.
        """
        if recipient == "advisor":
            self._run.is_advisor_required = True
        if key in self._state.mailboxes.sent_keys:
            return
        if is_relay_required(self._state, self._caller.role, recipient):
            notice = f"{sender} wrote straight to {recipient}. On this team that goes through the PM, who passed it on."
            self._state.send_message(sender, recipient, text, via="pm", key=key)
            self._state.emit_event(ev.Noticed("breach", notice, by=sender))
        else:
            self._state.send_message(sender, recipient, text, key=key)

    async def add_note(self, author: str, text: str) -> None:
        self._state.mailboxes.add_note(author, text)

    async def consume_unread_mail(self, subscriber: Subscriber) -> str:
        """Return the unread mail and mark it as read, for an agent that does not receive mail in a `CallAdmission`."""
        batch = self._state.mailboxes.get_unread_batch(subscriber)
        if not batch:
            return ""
        self._state.emit_event(batch.seen_event)
        return batch.text

    async def has_direct_mail(self, subscriber: Subscriber) -> bool:
        return self._state.mailboxes.has_unread_direct_mail(subscriber)

    async def send_mail_and_wait(
        self, subscriber: Subscriber, recipient: str, text: str, timeout_seconds: float, key: str = ""
    ) -> bool:
        """Send a message, wait for direct mail to `subscriber`, and return whether any arrived.

        Another task may use the caller's slot during the wait. The wait ends early once the tasks of `recipient` have
        finished.
        """
        await self.send_mail(subscriber.name, recipient, text, key)
        mailboxes = self._state.mailboxes
        recipient_tasks = [
            task_state
            for task_state in self._state.graph.tasks.values()
            if recipient in (task_state.name, task_state.task.assignee)
        ]

        def can_recipient_reply() -> bool:
            return recipient in _PERMANENT_ADDRESSES or any(
                task_state.status in ("pending", "running") for task_state in recipient_tasks
            )

        self._run.mail_waiters[subscriber.name] = recipient
        try:
            await self._run.wait_with_timeout(
                timeout_seconds, lambda: mailboxes.has_unread_direct_mail(subscriber) or not can_recipient_reply()
            )
        finally:
            self._run.mail_waiters.pop(subscriber.name, None)
        return mailboxes.has_unread_direct_mail(subscriber)

    async def wait_for_mail(self) -> tuple[list[ev.Sent], int]:
        """Wait for direct mail to the caller's role. Return it, with the cursor to pass to `mark_mail_read`.

        The mail stays unread, and the caller is marked as answering that mail until its next call of this handler.
        """
        session = self._session
        mailboxes = self._state.mailboxes
        subscriber = make_role_subscriber(self._caller.role)

        def update_answering_flag() -> bool:
            # Set inside the predicate, so `dispatch_tasks` never sees mail that is neither unread nor being answered.
            session.is_answering_mail = mailboxes.has_unread_direct_mail(subscriber)
            return session.is_answering_mail

        await self._run.wait_until(update_answering_flag)
        messages, cursor = mailboxes.get_unread_direct_mail(subscriber)
        session.unanswered_mail_offset = cursor - len(messages)
        return messages, cursor

    async def mark_mail_read(self, cursor: int) -> None:
        """Mark the mail of the caller's role as read, up to the `cursor` that `wait_for_mail` returned."""
        self._state.mailboxes.advance_cursor(make_role_subscriber(self._caller.role), cursor)

    async def resend_unanswered_mail(self) -> None:
        """Resend to the caller's role each message that it read during other work, if the sender still waits."""
        mailboxes = self._state.mailboxes
        for sender, recipient in list(self._run.mail_waiters.items()):
            if (
                recipient == self._caller.role
                and mailboxes.is_reply_pending(recipient, sender)
                and not mailboxes.has_unread_direct_mail(make_role_subscriber(recipient))
            ):
                last_message = next(
                    message
                    for message in reversed(mailboxes.messages)
                    if message.by == sender and message.to == recipient
                )
                mailboxes.send_message(sender, recipient, last_message.text)

    @override_permission(Permission(("pm",), "forwards mail"))
    async def forward_mail_to_leader(self, message: ev.Sent) -> None:
        self._state.send_message(message.by, "leader", message.text, via="pm")

    async def reply_to_waiting_senders(self, senders: Sequence[str], text: str) -> None:
        """Send `text` to each of `senders` that has had no reply, and is the user or is waiting for a reply."""
        role = self._caller.role
        for sender in senders:
            expects_reply = sender == USER_ADDRESS or sender in self._run.mail_waiters
            if expects_reply and self._state.mailboxes.is_reply_pending(role, sender):
                with suppress(RefusedError):
                    await self.send_mail(role, sender, truncate_middle(text, _MAX_REPLY_CHARACTERS))
