"""Takes the status page's pictures in docs/, after two minutes of chats on simulated replicas.

Run `PYTHONPATH=. python scripts/screenshot-status.py` in the root of a checkout.
"""

import asyncio
import random
import tempfile
from pathlib import Path

from tests.support.gateway import served, user
from tests.support.programs import browser_page

CHARTS_S = 120
USERS = 14
SYSTEM = (
    "You are the support assistant of a bicycle shop. Answer in a few short sentences, and ask for "
    "the order number before you change an order. Parts can be returned within 30 days if they are "
    "unused. Repairs take two working days, and the shop lends a bicycle for longer ones. Never "
    "promise a delivery date: give the one in the order. If a fault could make riding unsafe, tell "
    "the customer to stop riding, and offer the first free time in the workshop."
)
QUESTIONS = [
    "My rear brake rubs after the first ride. Can I adjust it myself?",
    "Which chain fits an eleven-speed cassette, and do you have it in stock?",
    "I ordered the wrong size of tyre. How do I send it back?",
    "Can you move my repair to Friday morning?",
    "How often should I replace the brake pads if I ride to work every day?",
]
ANSWER = {"role": "assistant", "content": "I have found the order. A mechanic will look today."}


async def keep_chatting(gateway, chance):
    while True:
        messages = [{"role": "system", "content": SYSTEM}]
        for _ in range(chance.randint(3, 7)):
            await asyncio.sleep(chance.uniform(0.5, 4))
            asked = " ".join(chance.sample(QUESTIONS, 2))
            messages.append(user(f"Order {chance.randint(10000, 99999)}. {asked}"))
            await gateway.chat(messages, stream=True, max_tokens=chance.randint(100, 250))
            messages.append(ANSWER)


async def take_pictures(url):
    async with browser_page(viewport={"width": 1280, "height": 960}) as page:
        await page.goto(url)
        await page.wait_for_selector("#requests tbody tr")
        await page.click("#requests tbody tr:nth-child(3)")
        await page.wait_for_selector(".tokens")
        for scheme, name in (("light", "status-page"), ("dark", "status-page-dark")):
            await page.emulate_media(color_scheme=scheme)
            await page.screenshot(path=f"docs/{name}.png", full_page=True)


async def main(folder):
    models = [{"name": "demo", "engine": "sim", "replicas": 4}]
    async with served(folder, models, health={"interval_s": 2}) as gateway:
        chats = [
            asyncio.create_task(keep_chatting(gateway, random.Random(n))) for n in range(USERS)
        ]
        await asyncio.sleep(CHARTS_S)
        await take_pictures(await gateway.page_link())
        for chat in chats:
            chat.cancel()


with tempfile.TemporaryDirectory() as name:
    asyncio.run(main(Path(name)))
