"""Using the console as a person does."""

from playwright.sync_api import expect


def hand_in(page, **files):
    page.locator("#files").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )


def pick(page, tag, **files):
    """Leaves only their answers on the page."""
    page.get_by_label("Tag", exact=True).select_option(tag)
    if (clear := page.get_by_role("button", name="Clear")).is_visible():
        clear.click()
    hand_in(page, **files)
    expect(page.locator(".answer h3")).to_have_text(list(files))
    expect(page.locator(".waiting")).to_have_count(0)


def drop(page, path):
    """From the disk, which alone gives the page a folder."""
    browser, data = (
        page.context.new_cdp_session(page),
        {"items": [], "files": [str(path)], "dragOperationsMask": 1},
    )
    for kind in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": kind, "x": 100, "y": 100, "data": data})


def saved(page, name):
    with page.expect_download() as download:
        page.get_by_role("button", name=name).first.click()
    return download.value.path().read_bytes()
