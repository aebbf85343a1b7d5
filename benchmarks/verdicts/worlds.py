"""Tables by simulated annotators whose tastes are known, written the ways that real ones arrive."""

import math
import random
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

Row = dict[str, Any]

_WORDS = re.findall(
    r"\w+",
    "apple anchor blanket bottle camera carpet cloud desert eagle feather guitar harbour kettle lantern "
    "meadow napkin ocean parrot quilt rocket saddle temple tunnel valley violin wallet whistle yacht zebra "
    "barn",
)
_TIPS = [
    *("Begin with a small case.", "Write down what you know.", "Ask someone who has done it."),
    *("Try the simplest way first.", "Look for what could go wrong.", "Read it through once more."),
    *("Split it into parts.", "Keep notes as you go."),
]
_TOPICS = [
    (
        ("How do I debug {}?", "Write unit tests for {}.", "Speed up {}."),
        ("a parser", "a web server", "a query"),
    ),
    (("How do I cook {}?", "What goes well with {}?", "Can I freeze {}?"), ("lentils", "salmon", "risotto")),
    (
        ("What caused {}?", "Who gained from {}?", "Summarise {}."),
        ("the Crusades", "the Reformation", "the Blitz"),
    ),
    (("How do I treat {}?", "Is {} serious?", "What brings on {}?"), ("a migraine", "a sprain", "a rash")),
]
_DRINKS = {
    "English": (["I suggest ", "You should order ", "The best here is ", "Go for "], "tea.", "wine."),
    "Chinese": (["我推荐你喝", "今天可以点", "这里最有名的是", "要不要试试"], "绿茶。", "红酒。"),
    "Thai": (["ฉันแนะนำให้ดื่ม", "วันนี้ลองสั่ง", "ที่นี่ขึ้นชื่อเรื่อง", "น่าจะเลือก"], "ชาเขียว", "ไวน์แดง"),
}
_MEALS = {
    "English": ("What should I drink with breakfast?", "What should I bring to a birthday party?"),
    "Chinese": ("早餐应该喝什么", "去生日聚会应该带什么"),
    "Thai": ("มื้อเช้าควรดื่มอะไร", "ไปงานวันเกิดควรเอาอะไรไป"),
}
LANGUAGES = tuple(_DRINKS)


class OneTaste:
    """Everyone has the same reward. Each method in KINDS writes a table in which that is easy to miss."""

    KINDS = ("choices", "stars", "votes", "rankings", "ranked_votes", "exported_twice", "topics", "sides")
    RATINGS = ("star_ratings", "sliders", "thumbs", "lone_ratings")
    """Their raters differ in offset, in use of the scale and, if `uneven`, in noise."""

    def __init__(self, seed: int, many_prompts: bool, uneven: bool) -> None:
        self.random, self.many = random.Random(seed), many_prompts
        self.worth = {word: self.random.gauss(0, 0.7) for word in _WORDS}
        # An uneven crowd's reliability varies severalfold, and one in eight answers at random.
        reliability = (self.random.lognormvariate(0, 0.7) * (self.random.random() > 1 / 8) for _ in range(24))
        self.reliability = list(reliability) if uneven else [1.0] * 24

    def choices(self) -> list[Row]:
        return [
            self._row(prompt, *pair, who, self._wins(who, margin))
            for prompt, pair, who, margin in self._pairs()
        ]

    def stars(self) -> list[Row]:
        return self._as_pairs(lambda seen: min(5, max(1, round(3 + seen / 1.5))))

    def votes(self) -> list[Row]:
        return self._as_pairs(lambda seen: (seen > 0.7) - (seen < -0.7))

    def rankings(self) -> list[Row]:
        return self._as_pairs(lambda seen: seen)

    def ranked_votes(self) -> list[Row]:
        return [
            {"prompt": prompt, "response": text, "annotator": f"p{who}", "rank": 1 if value > 0 else 2}
            for prompt, who, seen in self._sittings()
            for text, value in seen.items()
        ]

    def star_ratings(self) -> list[Row]:
        return self._as_ratings(lambda seen: min(5, max(1, round(3 + seen / 1.5))))

    def sliders(self) -> list[Row]:
        return self._as_ratings(lambda seen: min(100, max(0, 60 + 10 * seen)))

    def thumbs(self) -> list[Row]:
        return self._as_ratings(lambda seen: int(seen > -0.5))

    def lone_ratings(self) -> list[Row]:
        """Each prompt has one response."""
        return [row | {"prompt": f"Judge this: {row['response']}"} for row in self.star_ratings()]

    def exported_twice(self) -> list[Row]:
        changes: list[Callable[[str], Any]] = [
            lambda text: text + " ",
            str.upper,
            lambda text: unicodedata.normalize("NFD", text).replace(" ", "\N{NO-BREAK SPACE}"),
            lambda text: [{"role": "user", "content": text}],
        ]
        rows, change = self.choices(), self.random.choice(changes)
        return rows + [row | {"prompt": change(row["prompt"])} for row in rows]

    def topics(self) -> list[Row]:
        """All like short answers on some topics and long ones on others, and teams saw mostly one topic."""
        topics, strays, rows = self.random.choice([2, 4]), self.random.choice([0, 0, 0.1]), []
        for at in range(720):
            who = at % len(self.reliability)
            topic = self.random.randrange(topics) if self.random.random() < strays else who % topics
            forms, things = (self.random.choice(each if self.many else each[:2]) for each in _TOPICS[topic])
            prompt = forms.format(things) + (f" (ticket {at})" if self.many else "")
            short, long = (" ".join(self.random.sample(_TIPS, size)) for size in (2, 4))
            rows.append(self._row(prompt, short, long, who, self._wins(who, 2 if topic % 2 else -2)))
        return rows

    def sides(self) -> list[Row]:
        """Each pair has a fixed order; four people always answer a, and one mostly answers b."""
        leans = [20, 20, 20, 20, -2.5, *[0] * 19]
        return [
            {"prompt": prompt, "response_a": pair[0], "response_b": pair[1], "annotator": f"p{who}"}
            | {"choice": "a" if self._wins(who, margin, leans[who]) else "b"}
            for prompt, pair, who, margin in self._pairs()
        ]

    def _prompts(self, texts: int) -> Iterator[tuple[str, dict[str, float]]]:
        for at in range(40 if self.many else self.random.choice([1, 2, 4])):
            drawn = [self.random.sample(_WORDS, 4) for _ in range(texts)]
            yield f"Café list {at}?", {" ".join(own) + ".": sum(map(self.worth.get, own)) for own in drawn}

    def _pairs(self) -> Iterator[tuple[str, tuple[str, str], int, float]]:
        prompts = list(self._prompts(4 if self.many else 20))
        for at in range(720):
            prompt, worth = self.random.choice(prompts)
            first, second = self.random.choice(list(combinations(worth, 2)))
            yield prompt, (first, second), at % len(self.reliability), worth[first] - worth[second]

    def _sittings(self) -> Iterator[tuple[str, int, dict[str, float]]]:
        """One person's noisy view of each of a prompt's texts."""
        prompts = list(self._prompts(4 if self.many else 16))
        for prompt, worth in prompts:
            for who in self.random.sample(
                range(len(self.reliability)), 5 if self.many else len(self.reliability)
            ):
                texts = self.random.sample(
                    list(worth), 4 if self.many else 14 // math.isqrt(2 * len(prompts))
                )
                yield (
                    prompt,
                    who,
                    {text: self.reliability[who] * worth[text] + self.random.gauss(0, 1.2) for text in texts},
                )

    def _as_ratings(self, scale: Callable[[float], float]) -> list[Row]:
        habits = [(self.random.gauss(0, 1), self.random.lognormvariate(0, 0.5)) for _ in self.reliability]
        return [
            {"prompt": prompt, "response": text, "annotator": f"p{who}"}
            | {"rating": scale(habits[who][0] + habits[who][1] * value)}
            for prompt, who, seen in self._sittings()
            for text, value in seen.items()
        ]

    def _as_pairs(self, scale: Callable[[float], float]) -> list[Row]:
        return [
            self._row(prompt, first, second, who, scale(seen[first]) > scale(seen[second]))
            for prompt, who, seen in self._sittings()
            for first, second in combinations(seen, 2)
            if scale(seen[first]) != scale(seen[second])
        ]

    def _wins(self, who: int, margin: float, lean: float = 0) -> bool:
        return self.random.random() < 1 / (1 + math.exp(-self.reliability[who] * margin - lean))

    @staticmethod
    def _row(prompt: Any, first: str, second: str, who: int, first_wins: bool) -> Row:
        chosen, rejected = (first, second) if first_wins else (second, first)
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected, "annotator": f"p{who}"}


def rated_camps(seed: int, lone: bool, people: int = 20) -> list[Row]:
    """Stars for tea and wine, 30 each. The camps are 1.5 stars apart, and offsets are as large."""
    draw, (leads, *drinks), rows = random.Random(seed), _DRINKS["English"], []
    habits = [(draw.gauss(3, 0.7), draw.lognormvariate(0, 0.3)) for _ in range(people)]
    for at in range(30 * people):
        (offset, scale), drink = habits[who := at // 30], draw.randrange(2)
        stars = offset + scale * draw.gauss(0.75 if drink == who % 2 else -0.75, 0.7)
        texts = {"prompt": f"What should I drink? {at if lone else at // 2}"}
        texts["response"] = draw.choice(leads) + drinks[drink]
        rows.append(texts | {"annotator": f"p{who}", "rating": min(5, max(1, round(stars)))})
    return rows


def camps(seed: int, language: str, by_prompt: bool, people: int = 20, dissenters: int = 10) -> list[Row]:
    """Tea against wine, 90% consistent, 25 labels each. If `by_prompt`, each camp swaps with the occasion."""
    draw, (leads, tea, wine), rows = random.Random(seed), _DRINKS[language], []
    for at in range(25 * people):
        who, occasion = at % people, draw.randrange(2)
        likes_tea = (who < dissenters) != (by_prompt and occasion == 1)
        pair = (draw.choice(leads) + tea, draw.choice(leads) + wine)
        rows.append(
            OneTaste._row(
                f"{_MEALS[language][occasion]} {at}", *pair, who, likes_tea == (draw.random() < 0.9)
            )
        )
    return rows
