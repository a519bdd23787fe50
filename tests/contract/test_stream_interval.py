"""Real vLLM puts as many tokens in an event as a gateway that is short of CPU asks for."""

from admission.request import Event
from tests.contract.real_vllm import MODEL, contract, gateway_config
from tests.harness import wait_until
from tests.long_answers import Readers
from tests.pressure import press, takes_interval

pytestmark = contract

TOKENS = 43  # one, ten events of four, and two


async def test_the_answer_is_the_same_in_fewer_events(vllms, start_gateway, cleanup):
    weir, ended = await start_gateway(gateway_config(vllms[:1])), []
    weir.controller.subscribe(Event.END, ended.append)
    readers = Readers(weir.url, MODEL)
    cleanup.push_async_callback(readers.close)
    (backend,) = weir.controller.backends.values()
    press(weir, 4)
    await wait_until(lambda: takes_interval(weir))
    for api in "chat", "completions":
        before = backend.events
        batched = await readers.read(api, TOKENS)
        await wait_until(lambda: ended)
        assert ended.pop().output_tokens == TOKENS
        # A busy server may merge events further, and never splits one.
        assert batched.events <= 14 and TOKENS / 2 < backend.events - before < TOKENS
        assert batched == await readers.read(api, TOKENS, extra_body={"stream_interval": 1})
        await wait_until(lambda: ended)
        ended.clear()
