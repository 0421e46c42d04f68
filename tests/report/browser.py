"""Opens reports in Chromium, and lists what is cut off or covered in them."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

_SCRIPT = """
    const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
    const box = node => node.getBoundingClientRect();
    const within = (a, b) => a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
    const overlap = (a, b) =>
        a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 1 && b.top < a.bottom - 1;
    const faults = all('html, .scrolls, td').filter(node => node.scrollWidth > node.clientWidth + 1)
        .map(node => 'overflows: ' + node.tagName);
    for (const plot of all('.plot')) {
        const texts = [...plot.querySelectorAll('text')];
        for (const text of texts) {
            if (!within(box(text), box(plot))) faults.push('cut off: ' + text.textContent);
            const others = [...texts, ...plot.querySelectorAll('circle')].filter(other => other != text);
            if (others.some(other => overlap(box(text), box(other)))) faults.push('covered: ' + text.textContent);
        }
    }
    this.previousSibling.textContent = JSON.stringify({faults, ...(() => { MEASURE })()});
"""


def in_chromium(pages, folder, measure):
    """Returns, for each (HTML, width), its layout's `faults` and the object that the JavaScript `measure` returns."""
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    script = html.escape(_SCRIPT.replace("MEASURE", measure))
    frames = [
        f'<output></output><iframe width={width} height=800 onload="{script}" srcdoc="{html.escape(page)}"></iframe>'
        for page, width in pages
    ]
    file = folder / "frames.html"
    file.write_text('<meta charset="utf-8">' + "".join(frames))

    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--dump-dom"]
    flags += ["--disable-component-update", f"--user-data-dir={folder / 'profile'}"]
    if os.geteuid() == 0:  # Chromium does not start as root otherwise
        flags.append("--no-sandbox")
    dom = subprocess.run([chromium, *flags, file.as_uri()], capture_output=True, text=True, timeout=120).stdout
    return [json.loads(html.unescape(text)) for text in re.findall("<output>(.*?)</output>", dom)]
