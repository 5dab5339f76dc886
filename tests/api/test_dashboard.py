"""The dashboard in headless Chromium, against real router and stage processes."""

import contextlib
import json
import math
import re
import signal
import threading
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from stagewise_stage.execution.runner import Runner
from support import drawings, in_process, seeing
from support.processes import Stage, free_port, router, wait_for
from support.programs import program
from support.slow_link import SlowLink

KEY = "open sesame"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>&amp;"
GREEDY = json.dumps({"temperature": 0, "max_new_tokens": 12})
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PHONE = {"viewport": {"width": 390, "height": 664}, "is_mobile": True, "has_touch": True}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


class Dashboard:
    """A browser tab with the dashboard, which records the page's requests and errors."""

    def __init__(self, page, server, url):
        self.page, self.server, self.requests, self.errors = page, server, [], []
        page.on("request", lambda request: self.requests.append(request))
        page.on("console", lambda message: self.errors.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        page.goto(url)

    def unlock(self, key=KEY):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def expect_state(self, state):
        expect(self.page.locator("#state")).to_have_text(state)

    def wait_for_poll(self):
        """Wait until the page has shown a status that it asked for after this call."""
        for _ in range(2):  # The second poll shows that the page has dealt with the first.
            self.page.wait_for_event("request", lambda request: request.url.endswith("/status"))

    def record(self, expression):
        """Note each new value of a JavaScript expression from now on, and return a function that lists them."""
        values = self.page.evaluate_handle(f"""() => {{
            const values = [{expression}];
            const note = () => values.at(-1) === ({expression}) || values.push({expression});
            const changes = {{ subtree: true, childList: true, attributes: true, characterData: true }};
            new MutationObserver(note).observe(document.body, changes);
            return values;
        }}""")
        return values.json_value

    def send(self, text):
        self.page.get_by_label("Message").fill(text)
        self.page.keyboard.press("Enter")
        expect(self.page.locator(".question").last).to_have_text(text)
        return self.page.locator(".reply").last

    def amend_next_request(self, **added):
        """Add fields to the next chat request, on its way to the router."""

        def amend(route):
            route.continue_(post_data=route.request.post_data_json | added)

        self.page.route("**/v1/chat/completions", amend, times=1)

    def chat(self, text, **added):
        """Send a message with `added` in its request, and return the finished reply."""
        if added:
            self.amend_next_request(**added)
        reply = self.send(text)
        expect(reply.locator(".note, .error")).to_be_visible()
        return reply

    def conversations(self):
        return [request.post_data_json["messages"] for request in self.requests if request.method == "POST"]

    def last_conversation(self):
        return self.conversations()[-1]

    def answer(self, messages, **added):
        response = self.server.http.post("/v1/chat/completions", json={"messages": messages} | added)
        return response.json()["choices"][0]["message"]


@contextlib.contextmanager
def open_tab(browser, server, url=None, expected_errors="status of 401", **device):
    """Open the dashboard. Afterwards, check that it asked no other host for anything, and met no other errors."""
    url = url or server.url
    with browser.new_context(**device) as context:
        tab = Dashboard(context.new_page(), server, url)
        yield tab
        assert [each.url for each in tab.requests if not each.url.startswith(f"{url}/")] == []
        assert [error for error in tab.errors if not re.search(expected_errors, error)] == []


@contextlib.contextmanager
def dashboard(browser, model, stages, *flags, **options):
    flags = "--api-key", KEY, "--override-generation-config", GREEDY, *flags
    with router(model, stages, *flags) as server, open_tab(browser, server, **options) as tab:
        yield tab


def check_key(tab):
    page = tab.page
    tab.unlock("wrong")
    expect(page.locator("#key-error")).to_contain_text("refused")
    expect(page.locator("main")).to_be_hidden()
    tab.unlock()
    tab.expect_state("serving")
    page.reload()
    tab.expect_state("serving")
    other = page.context.new_page()
    other.goto(tab.server.url)
    expect(other.get_by_label("API key")).to_be_visible()
    other.close()


def check_ring(tab):
    status, cards = tab.server.status(), tab.page.locator(".stage")
    expect(cards.locator(".address")).to_have_text([stage["address"] for stage in status["stages"]])
    expect(cards.locator("[data-fact=layers]")).to_have_text(["0 (1 of 6)", "1-3 (3 of 6)", "4-5 (2 of 6)"])
    for card, stage in zip(cards.all(), status["stages"], strict=True):
        (backend,) = set(stage["backends"].values())
        expect(card.locator(".pill")).to_have_text(stage["state"])
        expect(card.locator("[data-fact=device]")).to_have_text(f"{stage['device']} · {stage['device_description']}")
        expect(card.locator("[data-fact=backend]")).to_have_text(backend)
        expect(card.get_by_label("Cache in use")).to_have_attribute("max", str(stage["cache"]["bytes"]))
    expect(tab.page.locator("#spares .address")).to_have_text([spare["address"] for spare in status["spares"]])


def check_conversation(tab):
    messages = []
    for question in "the quick brown fox", "seven stages":
        messages.append({"role": "user", "content": question})
        shown = tab.chat(question).locator(".content").text_content()
        assert tab.last_conversation() == messages
        assert shown
        assert shown == tab.answer(messages)["content"]
        messages.append({"role": "assistant", "content": shown})


def check_figures(tab):
    expect(tab.page.locator(".figure .period")).to_have_text(["last 10 s"] * 5 + ["now"])
    expect(tab.page.locator(".figure", has_text="Tokens a trip")).to_contain_text(re.compile(r"[1-9]\.\d\d with no"))
    expect(tab.page.locator(".figure", has_text="First token")).to_contain_text(re.compile(r"\d m?s median, p99 \d"))


def check_timeline(tab):
    page, server = tab.page, tab.server
    server.wait_until_idle()
    steps, pace = server.http.get("/status/timeline").json()["steps"], server.status()["pace"]
    last = page.locator(f".step.decode[data-number='{steps[-1]['number']}']")
    expect(last).to_be_attached()
    expect(page.locator("#verdict b")).to_have_text(pace["slowest"])
    expect(page.locator("#ring .slowest")).to_have_count(1)
    expect(page.locator("#ring .link b")).to_have_count(len(pace["links"]))

    page.get_by_role("button", name="Pause").dblclick()
    bars = [float(bar.get_attribute("x")) for bar in last.locator(".compute").all()]
    starts = [started for _, started, _, _ in steps[-1]["stages"]]
    assert [(x - bars[0]) / (bars[-1] - bars[0]) for x in bars] == pytest.approx(
        [(start - starts[0]) / (starts[-1] - starts[0]) for start in starts], abs=0.02
    )
    server.complete("a lazy dog", max_tokens=1)
    tab.wait_for_poll()
    newest = page.locator(f".step.prompt[data-number='{steps[-1]['number'] + 1}']")
    assert newest.count() == 0
    page.get_by_role("button", name="Resume").click()
    expect(newest).to_be_attached()


def test_a_serving_ring(browser, model, stages):
    flags = "--split", "1,3,2", "--spare", stages[3].address, "--served-model-name", MARKUP
    with dashboard(browser, model, stages[:3], *flags) as tab:
        tab.server.ready()
        check_key(tab)
        check_ring(tab)
        check_conversation(tab)
        check_figures(tab)
        check_timeline(tab)

        assert tab.chat("say it", guided_choice=[MARKUP], max_tokens=99).locator(".content").text_content() == MARKUP
        expect(tab.page.locator("#model")).to_have_text(MARKUP)
        assert tab.page.locator("img[src=x], #model *, .content *").count() == 0

        tab.page.set_viewport_size({"width": 360, "height": 740})
        tab.page.wait_for_event("request", lambda request: request.url.endswith("/status"))
        assert tab.page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_ring_that_starts_breaks_and_goes_away(browser, model, stages):
    port, expected = free_port(), "status of (400|401)|ERR_CONNECTION_|ERR_EMPTY_RESPONSE"
    thinking = "--chat-template", "{{ messages[-1].content }}<think>", "--reasoning-parser", "deepseek_r1"
    members = stages[0], f"127.0.0.1:{port}"
    with dashboard(browser, model, members, *thinking, "--resplit-after", "inf", expected_errors=expected) as tab:
        page, card = tab.page, tab.page.locator(".stage").last
        tab.unlock()
        tab.expect_state("starting")
        expect(card.locator(".pill")).to_have_text("waiting")

        with Stage(port=port):
            tab.server.ready()
            tab.expect_state("serving")
            expect(tab.chat("!" * 3000).locator(".error")).to_contain_text("2048 tokens")
            reply, messages = tab.chat("think", ignore_eos=True), [{"role": "user", "content": "think"}]
            assert tab.last_conversation() == messages
            expect(reply.locator(".reasoning p")).to_be_visible()
            assert reply.locator(".reasoning p").text_content() == tab.answer(messages, ignore_eos=True)["reasoning"]
            assert reply.locator(".content").text_content() == ""

        tab.expect_state("recovering")
        expect(page.locator(".stage .pill")).to_have_text(["loaded", "failed"])
        expect(card.locator(".error")).to_be_visible()
        expect(page.locator(".slowest")).to_have_count(0)
        expect(page.locator("#notice")).to_contain_text(f"127.0.0.1:{port}")
        expect(page.locator("#events [data-level=error]").first).to_contain_text(f"stage 1 (127.0.0.1:{port})")

        reply = tab.send("anyone there?")  # A broken ring keeps it waiting, so there is time to stop it.
        expect(page.locator("#figures")).to_contain_text("1 waiting")
        page.get_by_role("button", name="Stop").click()
        expect(reply.locator(".note")).to_have_text("Stopped")
        expect(page.locator("#figures")).to_contain_text("0 waiting")

        tab.server.process.kill()
        tab.expect_state("unreachable")
        expect(page.locator("#notice")).to_contain_text("The router cannot be reached")
        expect(tab.chat("hello?").locator(".error")).to_contain_text("The router cannot be reached")


class Brake:
    """Holds back the steps of a stage that runs in this process."""

    def __init__(self):
        self._free_steps, self._working = math.inf, False
        self._released = threading.Event()

    def hold(self, after_steps=0, working=False):
        """Let some more steps pass, and then hold one. It uses CPU time if it is `working`, and otherwise none."""
        self._released.clear()
        self._free_steps, self._working = after_steps, working

    def release(self):
        self._free_steps = math.inf
        self._released.set()

    def before_step(self):
        self._free_steps -= 1
        while self._free_steps < 0:
            self._released.wait(0.01 if self._working else None)


@pytest.fixture(scope="module")
def shared_ring(model):
    """Three stages: the first has a brake, and the link to the last is slow. No fault times out during a test."""
    brake, run, port = Brake(), Runner.run, free_port()

    def braked_run(*arguments):
        brake.before_step()
        return run(*arguments)

    flags = "--split", "3,2,1", "--stage-timeout", 120, "--override-generation-config", GREEDY
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(Runner, "run", braked_run)
        (first,) = stack.enter_context(in_process.stage_servers(1))
        middle = stack.enter_context(Stage())
        detour = stack.enter_context(SlowLink(port, delay=0.03))
        last = stack.enter_context(Stage("--advertise", detour.address, port=port))
        server = stack.enter_context(router(model, [first, middle, last], *flags)).ready()
        yield SimpleNamespace(server=server, brake=brake, middle=middle, last=last)


@pytest.fixture
def ring(shared_ring):
    yield shared_ring
    shared_ring.brake.release()
    for stopped in shared_ring.middle, shared_ring.server:
        stopped.process.send_signal(signal.SIGCONT)
    shared_ring.server.wait_until_idle()
    wait_for(lambda: not any(stage["holdup"] for stage in shared_ring.server.status()["stages"]))


def port_of(server):
    return int(server.url.rpartition(":")[2])


def test_a_slow_link_is_named_until_a_stage_is_stopped(browser, ring):
    stopped = f"stage 1 ({ring.middle.address})"
    ring.server.complete([5], 12)
    with open_tab(browser, ring.server) as tab:
        page = tab.page
        expect(page.locator("#verdict b")).to_have_text(f"the link from {stopped} to stage 2 ({ring.last.address})")
        expect(page.locator("#ring > li").nth(2).locator(".link.slowest")).to_be_visible()
        expect(page.locator("#timeline .hop.slowest").first).to_be_attached()

        ring.middle.process.send_signal(signal.SIGSTOP)
        tab.amend_next_request(ignore_eos=True)
        reply = tab.send("are you there?")
        expect(page.locator(".stage .pill")).to_have_text(["serving", "stalled", "serving"])
        tab.expect_state("stalled")
        expect(page.locator(".stage .error")).to_have_text([re.compile("stopped answering")])
        expect(page.locator("#verdict")).to_have_text(f"Held up by {stopped}")
        expect(page.locator(".slowest")).to_have_count(0)
        expect(reply.locator(".waiting")).to_contain_text(f"{stopped} has stopped answering")
        status = ring.server.status()
        assert (status["state"], status["pace"]["slowest"]) == ("serving", stopped)
        assert status["oldest_step_seconds"] > 0

        ring.middle.process.send_signal(signal.SIGCONT)
        expect(reply.locator(".note")).to_contain_text("12 tokens")
        expect(reply.locator(".waiting")).to_have_count(0)
        tab.expect_state("serving")


@pytest.mark.slow
def test_a_long_step_is_no_alarm_and_a_stuck_one_is(browser, ring):
    with open_tab(browser, ring.server) as tab:
        page = tab.page
        tab.expect_state("serving")
        alarms = tab.record("document.querySelectorAll('[data-state=stalled], .troubled').length")
        ring.brake.hold(working=True)
        reply = tab.send("a long prompt")
        expect(page.locator("#verdict")).to_contain_text("A step has been under way for")
        expect(reply.locator(".waiting")).to_be_visible()
        assert alarms() == [0]
        assert page.locator(".slowest").count() == 0

        ring.brake.hold(working=False)
        expect(page.locator(".stage .pill")).to_have_text(["stalled", "serving", "serving"])
        expect(page.locator(".stage .error")).to_contain_text("stuck in a step")


def test_a_paused_router_blames_no_stage(ring):
    ring.server.process.send_signal(signal.SIGSTOP)
    threading.Timer(1.5, ring.server.process.send_signal, [signal.SIGCONT]).start()
    assert [stage["holdup"] for stage in ring.server.status()["stages"]] == [None] * 3


def test_the_chat_on_a_phone_says_that_it_waits_for_a_dead_stage(browser, model, stages):
    with Stage() as doomed, dashboard(browser, model, [stages[0], doomed], "--resplit-after", "inf", **PHONE) as tab:
        tab.server.ready()
        tab.unlock()
        tab.expect_state("serving")
        tab.page.get_by_role("button", name="Send").scroll_into_view_if_needed()
        tab.amend_next_request(ignore_eos=True, max_tokens=2000)
        reply = tab.send("tell me a story")
        expect(reply.locator(".content")).not_to_be_empty()
        doomed.process.kill()

        expect(reply.locator(".waiting")).to_contain_text(re.compile(rf"Waiting.* stage 1 \({doomed.address}\)"))
        plain_cause = r": (the connection has closed|its port is closed, so its process has probably ended)\.$"
        expect(reply.locator(".waiting")).to_contain_text(re.compile(plain_cause))
        expect(reply.locator(".waiting")).to_be_in_viewport(ratio=0.99)
        expect(tab.page.locator("#notice")).not_to_be_in_viewport()
        assert tab.page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


# Pastes or drops a file, together with texts of these media types, and returns whether the page took it.
TRANSFER_A_FILE = """([kind, types]) => {
  const data = new DataTransfer();
  for (const type of types) data.setData(type, "text");
  data.items.add(new File(["bytes"], "image.png"));
  const options = { cancelable: true, clipboardData: data, dataTransfer: data };
  const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options);
  return !document.getElementById("chat-panel").dispatchEvent(event);
}"""


def test_the_chat_sends_images_and_keeps_one_that_is_refused(browser, stages, tmp_path):
    folder = seeing.build(tmp_path, "idefics3")
    file = drawings.saved(drawings.noise(40, 30))
    flags = "--limit-mm-per-prompt", "image=2"
    with dashboard(browser, folder, stages[:2], *flags, expected_errors="status of 40[01]") as tab:
        page = tab.page
        tab.server.ready()
        tab.unlock()

        def attach(*files):
            with page.expect_file_chooser() as opened:
                page.get_by_role("button", name="Image", exact=True).click()
            opened.value.set_files([dict(name=name, mimeType="image/png", buffer=data) for name, data in files])

        attach(*[("many.png", file)] * 3)
        expect(page.locator("#attachment-error")).to_contain_text("is 2")
        attach(("good.png", file), ("bad.png", b"nonsense"))
        expect(page.locator("#attachments img")).to_have_count(2)
        expect(tab.chat("what is this").locator(".error")).to_contain_text("Image 2 of the request cannot be used")

        page.get_by_role("button", name="Remove bad.png").click()
        expect(page.locator("#send")).not_to_have_attribute("aria-disabled", "true")
        reply = tab.chat("what is this")
        expect(reply.locator(".note")).to_be_visible()
        sent = drawings.for_chat_completions([drawings.user(drawings.noise(40, 30), "what is this")])
        assert tab.last_conversation() == sent
        assert reply.locator(".content").text_content() == tab.answer(sent)["content"]
        expect(page.locator(".question img")).to_have_js_property("naturalWidth", 40)
        expect(page.locator("#attachments")).to_be_hidden()

        # A spreadsheet's cells, an image that was copied in a browser, and a file that is dropped.
        transfers = ("paste", ["text/plain", "text/html"]), ("paste", ["text/html"]), ("drop", [])
        assert [page.evaluate(TRANSFER_A_FILE, each) for each in transfers] == [False, True, True]
        expect(page.locator("#attachments img")).to_have_count(2)


def double_tap(button):
    """Tap twice, as on a touch screen that does not report the second tap as part of a double click."""
    expect(button).to_be_enabled()
    button.evaluate("async (button) => { button.click(); await new Promise(requestAnimationFrame); button.click(); }")


def double_click(button):
    button.dblclick(delay=40)


@pytest.mark.parametrize("press_twice", [double_click, double_tap])
def test_pressing_send_or_stop_twice_is_one_action(browser, ring, press_twice):
    with open_tab(browser, ring.server) as tab:
        page, box, button = tab.page, tab.page.get_by_label("Message"), tab.page.locator("#send")
        ring.brake.hold(working=True)
        box.fill("once")
        press_twice(button)
        expect(button).to_be_enabled()
        assert (button.text_content(), page.locator(".note").count()) == ("Stop", 0)

        box.fill("a draft")
        press_twice(button)
        expect(page.locator(".note")).to_have_text("Stopped")
        expect(button).to_be_enabled()
        assert (button.text_content(), box.input_value()) == ("Send", "a draft")
        assert tab.conversations() == [[{"role": "user", "content": "once"}]]


def test_a_retry_takes_the_place_of_the_reply_that_broke_off(browser, ring):
    with SlowLink(port_of(ring.server)) as link, open_tab(browser, ring.server, link.url, "net::ERR_") as tab:
        page, question = tab.page, [{"role": "user", "content": "the quick brown fox"}]
        ring.brake.hold(after_steps=8, working=True)
        reply = tab.send("the quick brown fox")
        expect(reply.locator(".content")).not_to_be_empty()
        link.cut()
        expect(reply.locator(".error")).to_contain_text("The connection to the router broke")

        ring.brake.release()
        double_click(page.get_by_role("button", name="Send"))
        expect(page.locator(".note")).to_contain_text("tokens")
        assert tab.conversations() == [question, question]
        assert page.locator(".question").all_text_contents() == ["the quick brown fox"]
        assert page.locator(".content").all_text_contents() == [tab.answer(question)["content"]]


def test_failures_on_the_way_to_the_router_have_plain_causes(browser, ring):
    with open_tab(browser, ring.server, expected_errors="status of 502|net::ERR_") as tab:
        page = tab.page
        for status, cause in (502, "or a proxy in front of it, answered with HTTP error 502"), (200, "sign-in page"):
            answer = {"status": status, "content_type": "text/html", "body": MARKUP}
            page.route("**/v1/chat/completions", lambda route, _, answer=answer: route.fulfill(**answer), times=1)
            expect(tab.chat(f"status {status}").locator(".error")).to_contain_text(cause)

        page.context.set_offline(True)
        box = page.get_by_label("Message")
        box.fill("offline")
        # The second Enter comes as soon as the failure has put the question back into the box.
        box.evaluate("""async (box) => {
            const pressEnter = () => box.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
            pressEnter();
            while (!box.value) await new Promise((resolve) => setTimeout(resolve));
            pressEnter();
        }""")
        expect(page.locator(".reply .error").last).to_have_text("This device is offline.")
        expect(page.locator("#notice")).to_contain_text("This device is offline.")
        assert len(tab.conversations()) == 3


def test_the_page_may_load_nothing_from_another_origin(browser, ring):
    """The other origin is a relay to the same router, so all of this would load if the policy allowed it."""
    load_each_kind = """(other) => {
        const add = (tag, properties) => new Promise((resolve) => {
            const element = Object.assign(document.createElement(tag), properties);
            element.onload = () => resolve("loaded");
            element.onerror = () => resolve("refused");
            document.body.append(element);
        });
        return Promise.all([
            add("img", { src: `${other}/dashboard/icon.svg` }),
            add("link", { rel: "stylesheet", href: `${other}/dashboard/style.css` }),
            add("script", { src: `${other}/dashboard/format.js` }),
            fetch(`${other}/version`, { mode: "no-cors" }).then(() => "loaded", () => "refused"),
        ]);
    }"""
    for ignore_policy, outcome in (False, "refused"), (True, "loaded"):
        with SlowLink(port_of(ring.server)) as other, browser.new_context(bypass_csp=ignore_policy) as context:
            page = context.new_page()
            page.goto(ring.server.url)
            assert page.evaluate(load_each_kind, other.url) == [outcome] * 4
            assert bool(other.connections) == ignore_policy


NEWEST_STEP = "Math.max(-1, ...[...document.querySelectorAll('.step')].map((step) => step.dataset.number))"


@pytest.mark.slow
def test_a_really_slow_link_to_the_browser(browser, ring):
    server = ring.server
    server.complete([5], 128)
    timeline = server.http.get("/status/timeline")
    with SlowLink(port_of(server)) as link:
        link.delay, link.bytes_per_second = 0.3, 30_000
        link.hold_reply("/status/timeline")
        with open_tab(browser, server, link.url) as tab:
            page = tab.page
            tab.expect_state("serving")  # It does not wait for the timeline.
            states, steps = tab.record("document.body.dataset.state"), tab.record(NEWEST_STEP)

            # Even by itself, the timeline now takes longer than the 10 s for which the page waits for a silent router.
            link.bytes_per_second = len(timeline.content) / 11
            link.release()
            expect(tab.chat("the quick brown fox").locator(".note")).to_contain_text("tokens")
            assert page.locator(".content").text_content() == tab.answer(tab.last_conversation())["content"]
            expect(page.locator(".step").first).to_be_attached()
            expect(page.locator("#window")).to_contain_text("ago")
            assert (states(), steps()) == (["serving"], [-1, timeline.json()["steps"][-1]["number"]])

            # A status is held up past that limit, and is let go only after a newer one has overtaken it.
            link.hold_reply("/status")
            wait_for(link.held.is_set)
            ring.middle.process.send_signal(signal.SIGSTOP)
            expect(page.locator("#age")).to_contain_text("ago")
            expect(page.locator("#notice")).to_contain_text("The router has sent nothing for 10 s")
            tab.expect_state("stalled")
            link.release()
            tab.wait_for_poll()
            assert states() == ["serving", "unreachable", "stalled"]


@pytest.mark.slow
def test_hosts_are_added_and_drained_with_the_cluster_token(browser, model):
    env = {"STAGEWISE_TOKEN": "of this cluster"}
    with (
        Stage(env=env) as first,
        Stage(env=env) as second,
        router(model, [first], "--api-key", KEY, env=env) as server,
        open_tab(browser, server, expected_errors="status of (400|401|403|409)") as tab,
    ):
        page = tab.page

        def press(button, address, outcome):
            page.get_by_label("Host address").fill(address)
            page.get_by_role("button", name=button).click()
            expect(page.locator("#host-outcome")).to_contain_text(outcome)

        tab.unlock()
        tab.expect_state("serving")
        page.get_by_text("Add or drain a host").click()
        press("Add", second.address, "an API key is not enough")
        page.get_by_label("Cluster token").fill(env["STAGEWISE_TOKEN"])
        press("Drain", first.address, "No other stage is up")
        press("Add", MARKUP, "is not an address")
        press("Add", second.address, "is in the ring")
        expect(page.locator(".stage .address")).to_have_text([first.address, second.address])
        press("Drain", first.address, "is drained")
        expect(page.locator(".stage .address")).to_have_text([second.address])
        expect(page.locator("#change")).to_have_text(f"Drained: {first.address}.")
        assert env["STAGEWISE_TOKEN"] not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
