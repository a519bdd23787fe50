"""One try of a request on one backend: the bytes from its socket to the client's.

Nothing is sent to the client until the reply has shown itself to be an answer. That moment is the
commit. Before it, a failure can be hidden by trying another backend. After it, only by resuming.
"""

import asyncio
import time
from collections.abc import Callable

from admission.request import Usage
from backends.http.upstream import Headers, Reply, UpstreamCall, UpstreamError
from backends.protocol.answers import CUT_SHORT, Skimmer, read_whole
from backends.protocol.apis import Dialect
from backends.protocol.errors import Refusal
from backends.protocol.json_end import is_labelled_json
from backends.protocol.sse import StreamReader
from backends.vllm.shutdown import may_have_aborted
from gateway.driver import TIMER_RESOLUTION_S
from gateway.proxy.attempt_result import (
    COMPLETED,
    CUT,
    INTERRUPTED,
    SILENT,
    AttemptResult,
    not_resumed,
    result_for,
    result_for_answer,
    result_for_status,
    timed_out,
)
from gateway.proxy.batching import BatchedEvents
from gateway.proxy.hosted import from_hosted
from gateway.proxy.outlier_report import OutlierReport
from gateway.proxy.responder import Responder
from gateway.proxy.resumer import Resumer
from gateway.proxy.services import Services
from gateway.resume.events import DONE, NotResumable
from gateway.resume.splice import Splice

# A reply that does not stream is held whole, so that it can be judged and a cut one tried again.
# One larger than this is passed on as it comes. 512 embeddings of 1,024 floats in base64 fit.
MAX_HELD_BYTES = 4 * 2**20
STOOD_STILL_GRACE_S = 1.0  # to read what arrived while the gateway itself was paused
SILENCE_RECHECK_S = 1.0  # for a stream past its timeout, while the engine is at work on it


class Attempt:
    """The `Receiver` of one upstream call. `ended` gets its `AttemptResult`, exactly once."""

    def __init__(
        self,
        services: Services,
        responder: Responder,
        resumer: Resumer,
        reader: StreamReader,
        dialect: Dialect,
        on_commit: Callable[[], None] | None,
        splice: Splice | None = None,
    ) -> None:
        """With a `splice`, the reply continues an answer that has begun."""
        ticket = resumer.ticket
        assert ticket.lease is not None
        self.backend = ticket.lease.backend
        self.move_off = resumer.move_off
        self.untold_error = b""  # the backend's own last events, held in case of a resumption
        self.streams = ticket.request.streaming
        self.batched: BatchedEvents | None = None
        self.committed = False
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[AttemptResult] = self._loop.create_future()
        self.result: AttemptResult | None = None  # stays readable when the waiter was cancelled
        self.heard_at = time.monotonic()  # when it was sent, and later when output last came
        self._services = services
        self._timeouts = services.settings.timeouts
        self._responder = responder
        self._exchange = responder.exchange
        self._ticket = ticket
        self._reader = reader
        self._dialect = dialect
        self._on_commit = on_commit
        self._transcript = resumer.kept.transcript if resumer.kept else None
        self._splice = splice
        self._parsed_events = -1  # while the reader's count is this, all it gives are plain tokens
        self._hosted = services.fleet.is_hosted(self.backend)
        reader.doubts_ending = dialect is Dialect.RESPONSES and services.fleet.is_vllm(self.backend)
        self._confirming: asyncio.Task[None] | None = None
        self._call = UpstreamCall()
        self._status = 0
        self._headers: Headers = []
        self._held = bytearray()
        self.is_stream = False
        self._flowing = False  # a committed stream in good order, with every sequence begun
        self._prefilled = False
        self._paused = False
        self._counted_events = self._counted_starts = 0
        self._times_gaps = False
        self._skimmer: Skimmer | None = None
        self._whole_usage = Usage()
        self._outlier_report: OutlierReport | None = None
        self._timer: asyncio.TimerHandle | None = None

    def start(self, target: str, headers: Headers, body: bytes, as_received: bytes) -> None:
        """A request is known again by its body `as_received`, as edits differ between tries."""
        upstream = self._services.fleet.upstream(self.backend)
        if not self._hosted:
            self._outlier_report = OutlierReport(
                self._services, self._ticket, self.backend, headers, as_received
            )
        self._call = upstream.send(b"POST", target.encode("latin-1"), headers, body, self)
        self._exchange.on_backpressure = self._set_paused
        self._services.attempts.add(self)
        self._check_silence()

    def close(self) -> None:
        """Cancel the timers and the upstream call, which aborts any work left on the backend."""
        self._call.cancel()
        if self.batched is not None:  # usage has told what the last event held
            self.backend.events += self.batched.take()
        if self._timer is not None:
            self._timer.cancel()
        if self._confirming is not None:
            self._confirming.cancel()
        self._exchange.on_backpressure = self._on_commit = None
        self._services.attempts.discard(self)
        if verdict := self._outlier_report:
            self._outlier_report = None
            verdict.give(
                self.result or (COMPLETED if self.told_everything else None), self.committed
            )

    @property
    def over(self) -> bool:
        return self.ended.done() or self.told_everything or self._confirming is not None

    def interrupt(self) -> None:
        if self._transcript is not None:
            self._transcript.release()
        self._end(INTERRUPTED)

    @property
    def usage(self) -> Usage:
        if self.result is INTERRUPTED:
            return Usage()  # admission has accounted for it
        if self._splice is not None:
            return self._splice.usage(self._reader.usage)
        if self.is_stream:
            return self._reader.usage if self.batched is None else self.batched.usage
        return self._skimmer.usage if self._skimmer else self._whole_usage

    @property
    def told_everything(self) -> bool:
        """Whether the client has had the last event of a good answer. The SDKs leave right then."""
        whole = self.committed and self._reader.done and self._reader.error is None
        return whole and not (self.result and self.result.unresumable)

    def break_off(self, refusal: Refusal) -> None:
        """End a committed answer in a way that the client cannot take for a whole one."""
        if self.is_stream:
            events_sent = self._reader.output_events + self._reader.other_events
            self._responder.refuse(refusal, events_sent)
        else:
            self._exchange.cut()

    # What the backend sends.

    def on_head(self, status: int, headers: Headers) -> None:
        self._status = status
        self._headers = from_hosted(headers) if self._hosted else headers
        content_type = dict(headers).get(b"content-type", b"")
        self.is_stream = status == 200 and content_type.lower().startswith(b"text/event-stream")
        if self._exchange.status and status < 400 and not self.is_stream:
            self._end(CUT)  # a keep-alive has promised the client a stream

    def on_data(self, data: bytes) -> None:
        if self._flowing:  # the token path
            reader = self._reader
            before = reader.output_events
            data = reader.feed(data)
            outputs, transcript = reader.output_events - before, self._transcript
            if transcript is not None and not (
                reader.parsed_events == self._parsed_events
                and transcript.note_tokens(data, outputs)
            ):
                data = self._for_client(data)
            if data:
                self._exchange.write(data)
            if outputs:
                self._note_output(outputs)
            if reader.error is CUT_SHORT:
                self._fail(CUT)
        elif self.is_stream:
            self._on_opening_events(self._reader.feed(data))
        else:
            self._on_whole_part(data)

    def on_end(self, data: bytes) -> None:
        reader = self._reader
        if self.is_stream and reader.doubts_ending:
            self.on_data(data)
            if self.result is None and reader.withheld:
                self._confirm(lambda: self._end_stream(reader.believe_ending))
            elif self.result is None:
                self._end_stream(reader.believe_ending)
        elif self.is_stream:
            self._end_stream(lambda: reader.feed(data))
        elif self.committed:
            self._end_large(data)
        else:
            body = bytes(self._held) + data
            if reader.doubts_ending and b'"status":"completed"' in body:
                self._confirm(lambda: self._end_whole(body))
            else:
                self._end_whole(body)

    def _confirm(self, finish: Callable[[], None]) -> None:
        """Ask the backend whether the answer ended by itself."""

        async def confirm() -> None:
            aborted = await may_have_aborted(self._services.fleet.upstream(self.backend))
            self._confirming = None
            if aborted:
                self._fail(CUT)
            else:
                finish()

        self._confirming = asyncio.create_task(confirm())

    def on_failure(self, error: UpstreamError) -> None:
        self._fail(result_for(error))

    # Streams.

    def _for_client(self, events: bytes) -> bytes:
        """Ends the attempt if they are of a continuation that cannot be spliced."""
        reader = self._reader
        if self._transcript is None:
            return events
        if self._splice is None:
            self._parsed_events = reader.parsed_events
        else:
            try:
                events = self._splice.feed(events)
            except NotResumable as error:
                self._transcript.release()
                self._end(not_resumed(error))
                return b""
        return self._transcript.pass_on(events, reader.error is not None)

    def _on_opening_events(self, events: bytes) -> None:
        """The client gets its bytes first, and admission hears of them afterwards."""
        reader = self._reader
        if self.committed:
            if events := self._for_client(events):
                self._exchange.write(events)
        else:
            self._held += events
            answers = reader.output_events or (reader.done and reader.error is None)
            if answers or (len(self._held) > MAX_HELD_BYTES and reader.error is None):
                self._commit()
        if self.result is not None:
            return

        if reader.prefilled and not self._prefilled:
            self._prefilled = True
            self._services.controller.first_token(self._ticket, time.monotonic())
            self._services.driver.wake()
        if self.committed:
            # A sequence's first event is the prefill's, and says nothing of the decode speed.
            decode_events = reader.output_events - reader.started_sequences
            self._note_output(decode_events - self._counted_events)
            starts = reader.started_sequences
            self._services.fleet.report_first_tokens(self.backend, starts - self._counted_starts)
            self._counted_events, self._counted_starts = decode_events, starts
            self._flowing = reader.started_sequences >= self._ticket.request.sequences
            self._times_gaps = self._flowing and self._services.telemetry.samples_gaps(self._ticket)
            if self._exchange.congested and self._splice is not None and not self._paused:
                self._set_paused(True)  # as it was before this attempt began
        if reader.error is CUT_SHORT or (reader.error and not self.committed):
            self._fail(result_for_answer(reader.error))

    def _note_output(self, decode_events: int) -> None:
        now = time.monotonic()
        self.backend.events += decode_events if self.batched is None else self.batched.take()
        if self._times_gaps:
            self._services.telemetry.token_gap(self._ticket, now - self.heard_at)
        self.heard_at = now

    def _end_stream(self, last: Callable[[], bytes]) -> None:
        reader = self._reader
        before = reader.output_events
        events = last() + reader.close()
        if not self._flowing:
            self._on_opening_events(events)
            events = b""
        else:
            events = self._for_client(events)
            if reader.output_events != before:
                self._note_output(reader.output_events - before)
        self._fail(CUT, events)

    def _fail(self, result: AttemptResult, last_events: bytes = b"") -> None:
        """End with this failure, unless the stream has already told the client how it ended."""
        if self.result is not None:
            return
        error, transcript = self._reader.error, self._transcript
        held = transcript.release() if transcript else b""
        has_error = self.committed and error is not None and error.body is not None
        if error is not None and has_error:
            result = result_for_status(error.status)
        if self.told_everything:
            self._exchange.end(last_events + held)
            result = COMPLETED
        elif transcript is not None and transcript.finished:
            self._exchange.end(last_events + DONE)
            result = COMPLETED
        elif has_error and (transcript is None or transcript.spoiled):
            self._exchange.end(last_events + held)
        else:
            self.untold_error = held if has_error and self._splice is None else b""
            if last_events:
                self._exchange.write(last_events)
        self._end(result)

    # Replies that do not stream.

    def _on_whole_part(self, data: bytes) -> None:
        if self.committed:
            self._skim(data)
            self._exchange.write(data)
            return
        self._held += data
        if len(self._held) <= MAX_HELD_BYTES:
            return
        if self._exchange.status:
            self._end(CUT)
        else:
            self._responder.stop_keep_alive()
            self._skim(bytes(self._held))
            self._commit()

    def _skim(self, data: bytes) -> Skimmer:
        self._skimmer = self._skimmer or Skimmer(self._dialect, is_labelled_json(self._headers))
        self._skimmer.feed(data)
        self.heard_at = time.monotonic()
        return self._skimmer

    def _end_large(self, data: bytes) -> None:
        if self._skim(data).error and self._status < 300:
            self._end(CUT)
        else:
            self._exchange.end(data)
            self._end(result_for_status(self._status))

    def _end_whole(self, body: bytes) -> None:
        if self._status >= 300:
            reply = Reply(self._status, self._headers, body)
            self._end(result_for_status(self._status, reply))
            return
        self._whole_usage, error = read_whole(self._dialect, body, is_labelled_json(self._headers))
        if error is not None:
            self._end(result_for_answer(error))
            return
        self._responder.whole(self._status, self._headers, body)
        self._note_commit()
        self._end(COMPLETED)

    # The commit and the end.

    def _commit(self) -> None:
        held, self._held = bytes(self._held), bytearray()
        held = self._for_client(held) if self.is_stream else held
        self._responder.begin(self._status, self._headers, held)
        self._note_commit()

    def _note_commit(self) -> None:
        self.committed = True
        self._headers = []
        if self._on_commit is not None and self._status < 300:
            self._on_commit()

    def _end(self, result: AttemptResult) -> None:
        self.result = result
        self.close()
        if not self.ended.done():
            self.ended.set_result(result)

    # Slow readers and silent backends.

    def _set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._times_gaps = False  # a slow client now causes the gaps, so do not sample them
        self.heard_at = now = time.monotonic()
        if paused:
            self._call.pause()
            self._services.controller.pause(self._ticket, now)
        else:
            self._call.resume()
            self._services.controller.resume(self._ticket, now)
        self._services.driver.wake()

    def expect_output(self, within_s: float) -> None:
        """The backend has been ejected. End the attempt unless output comes in time."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(within_s, self._check_progress, self.heard_at)

    def _check_progress(self, heard_at: float) -> None:
        if self.heard_at == heard_at and not self._paused:
            self._fail(SILENT)
        else:
            self._check_silence()

    def _check_silence(self) -> None:
        """One timer for every timeout. A token only updates `heard_at`, and never resets it."""
        timeouts = self._timeouts
        if self.committed:
            limit_s, awaited = timeouts.token_gap_s, "further output"
        elif self.streams:
            limit_s, awaited = timeouts.first_token_s, "output"
        else:
            limit_s, awaited = timeouts.response_s, "answer"
        now = time.monotonic()
        left_s = limit_s if self._paused else self.heard_at + limit_s - now
        if left_s <= 0 and self._services.controller.loop.stood_still(now):
            left_s = STOOD_STILL_GRACE_S  # timers run before sockets are read
        fleet = self._services.fleet
        if left_s <= 0 and self.streams and fleet.works_unseen(self.backend, now - limit_s, now):
            left_s = min(self.heard_at + timeouts.response_s - now, SILENCE_RECHECK_S)
        if left_s > 0:
            delay_s = min(left_s, timeouts.token_gap_s) + TIMER_RESOLUTION_S
            self._timer = self._loop.call_later(delay_s, self._check_silence)
        else:
            self._fail(
                timed_out(f"The backend sent no {awaited} for {round(now - self.heard_at, 1):g} s.")
            )
