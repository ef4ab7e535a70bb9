"""The profile's page, in headless Chromium. Each test leaves a screenshot in its folder."""

import numpy as np
import pytest
from browser import Browser

import popart
import tremula
from tests.profiles import MARKUP, chain, chain_batch, figures_in
from tests.small_models import identity

STEPS = 5000
NAMES = "#costs td.name"


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def browser(chromium, tmp_path, monkeypatch):
    """In every test, the page raises nothing, fetches nothing and shows only real numbers."""
    monkeypatch.chdir(tmp_path)
    yield chromium
    chromium.screenshot("page.png")
    assert chromium.reported("Runtime.exceptionThrown") == chromium.reported("Log.entryAdded") == []
    urls = [sent["request"]["url"] for sent in chromium.reported("Network.requestWillBeSent")]
    assert len([url for url in urls if not url.startswith("data:")]) == 1
    (text,) = chromium.texts("main")
    assert not any(word in text for word in ["NaN", "undefined", "Infinity", "∞", "[object"])
    assert chromium.evaluate("document.documentElement.scrollWidth <= innerWidth")


def show(browser, profile, **window):
    profile.write_html("page.html")
    browser.open("page.html", **window)


def trainer(model, **options):
    loss, options = tremula.CrossEntropy("logits"), tremula.Options(**options)
    return tremula.Trainer(model, loss, tremula.Adam(1e-3), options=options, threads=2)


def picture(browser, section):
    return browser.evaluate(f"document.querySelector('#{section} canvas').toDataURL()")


def painted_share(browser, section):
    """The share of a chart's pixels that are plainly blue."""
    return browser.evaluate(f"""(() => {{
        const canvas = document.querySelector('#{section} canvas');
        const {{ data }} = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
        const pixels = new Uint32Array(data.buffer);
        return pixels.filter((x) => ((x >> 16) & 255) - (x & 255) > 80).length / pixels.length;
    }})()""")


def test_a_long_plan_is_drawn_sorted_filtered_and_zoomed(browser):
    model = chain([f"layer.{index}/MatMul" for index in range(STEPS)])
    profile = tremula.Session(model, threads=2).profile({"x": chain_batch()["x"]}, runs=2)
    show(browser, profile)
    assert len(figures_in("page.html")["steps"]) == STEPS
    assert browser.texts("h2") == ["Timeline", "Layers", "Memory", "On an IPU"]
    assert browser.evaluate("document.querySelectorAll('*').length") < 1000
    assert painted_share(browser, "timeline") > 0.1 < painted_share(browser, "memory")

    seconds = [profile.layers[name]["seconds"] for name in browser.texts(NAMES)]
    assert seconds == sorted((x["seconds"] for x in profile.layers.values()), reverse=True)[:10]
    browser.click("#costs input")
    browser.call("Input.insertText", text="layer.499")
    browser.click("#costs th button")
    assert browser.texts(NAMES)[:3] == ["layer.499", "layer.4990", "layer.4991"]
    browser.click("#costs th button")
    assert browser.texts(NAMES)[0] == "layer.4999"
    browser.click("#costs .more")
    assert len(browser.texts(NAMES)) == 11

    whole = picture(browser, "timeline")
    browser.drag(*(browser.point("#timeline canvas", across, 0.2) for across in [0.5, 0.52]))
    assert picture(browser, "timeline") != whole
    browser.click("#timeline .tools button")
    assert picture(browser, "timeline") == whole
    browser.click(NAMES)
    assert picture(browser, "timeline") != whole


def test_markup_in_names_is_shown_and_not_run(browser):
    show(browser, trainer(chain(MARKUP)).profile(chain_batch(), runs=9, host_memory=1))
    assert {MARKUP[1], MARKUP[2]} <= set(browser.texts(NAMES))
    browser.click("#held .more")
    assert f"{MARKUP[0]} weight" in browser.texts("#held td.name")
    browser.click("#costs .choice button:nth-child(2)")
    tips = []
    for section in ["timeline", "memory"]:
        for across in np.linspace(0.07, 0.99, 60):
            browser.hover(browser.point(f"#{section} canvas", across, 0.2))
            tips += browser.texts("#tip:not([hidden])")
    assert any("<script>" in tip for tip in tips)
    assert browser.evaluate("[window.pwned, document.images.length, document.scripts.length]") == [
        None,
        0,
        2,
    ]


def test_a_pipeline_shows_its_stages_and_ipus_on_a_narrow_dark_screen(browser):
    model = chain([f"layer.{index}/MatMul" for index in range(8)], 64, "rows")
    trained = trainer(model, pipeline_stages=2, accumulation=4)
    show(browser, trained.profile(chain_batch(64, 64), runs=2), width=420, theme="dark")
    tips = []
    for across in np.linspace(0.2, 0.99, 30):
        browser.hover(browser.point("#timeline canvas", across, 0.8))
        tips += browser.texts("#tip:not([hidden])")
    assert any("micro-batch" in tip for tip in tips)
    browser.click("#ipu tr.pickable:nth-child(2) td")
    assert "Largest at the peak of IPU 1" in browser.texts("#ipu h3")


def test_a_model_that_does_not_fit_shows_what_would_help(browser):
    model = chain([f"layer.{index}/MatMul" for index in range(24)], 64, "rows")
    profile = trainer(model).profile(
        chain_batch(64, 1 << 16), runs=1, ipu="mk1", host_memory="200M"
    )
    show(browser, profile)
    assert "Does not fit" in browser.texts(".card strong")
    assert "fits" in browser.texts("#remedies td")
    assert browser.texts("#budget h3")[0].startswith("Over the budget of 200 MiB")
    assert "fits" in browser.texts("#budget td")
    browser.click("#memory canvas", across=0.1)
    assert browser.texts("#live h3")[0].startswith("Live at the mark")


def test_a_program_that_has_not_run_has_a_page_without_times(browser, monkeypatch):
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"autoReport.all": "true"}')
    model, device = chain(["a", "b"]).SerializeToString(), popart.DeviceManager().createCpuDevice()
    popart.InferenceSession(model, popart.DataFlow(1, ["logits"]), device).prepareDevice()
    browser.open("inference/profile.html")
    assert browser.texts("h2") == ["Layers", "Memory", "On an IPU"]
    assert "measured" not in browser.texts(".basis")


def test_a_model_with_nothing_to_do_has_a_page(browser):
    show(browser, tremula.Session(identity("float32", [0])).profile({"x": []}, runs=1))
    assert browser.texts(".card strong")[2] == "0 B"
