"""An evaluation's figures as sentences, for the terminal and for the report."""

from typing import Any


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2%}"


def headlines(figures: dict[str, Any]) -> list[tuple[str, ...]]:
    """Returns a row for each figure, with its name and its value for each version."""
    titles = {
        "accuracy": "Exact lines" if figures["kind"] == "text" else "Accuracy",
        "top5": "Top-5",
        "character_error_rate": "Character error rate",
    }
    versions = [figures, *([figures["against"]] if "against" in figures else [])]
    return [
        (title, *(percent(each[key]) for each in versions)) for key, title in titles.items() if key in figures
    ]


def comparison(figures: dict[str, Any]) -> list[str]:
    if not (against := figures.get("against")):
        return []
    new, old = figures["version"], against["version"]
    agreement = f"Versions {new} and {old} agree on {percent(against['agreement'])} of the photos."
    if "difference" not in against:
        return [agreement]
    low, high = (100 * each for each in against["interval"])
    verdict = "better than" if low > 0 else "worse than" if high < 0 else "not clearly different from"
    return [
        f"Version {new} is {verdict} version {old}: {100 * against['difference']:+.2f} points, "
        f"with a 95% interval from {low:+.2f} to {high:+.2f}.",
        f"It fixed {against['fixed']:,} and broke {against['broke']:,}. {agreement}",
    ]


def left_out(figures: dict[str, Any]) -> list[str]:
    causes = {"unlabelled": "with no label", "unusable": "that could not be read"}
    return [
        f"Photos {cause} are left out: {figures[key]:,}." for key, cause in causes.items() if figures[key]
    ]


def worst_first(figures: dict[str, Any]) -> list[dict[str, Any]]:
    """Sorts the classes by recall. Last come those that the model gave, but that no photo has."""
    return sorted(figures.get("classes", ()), key=lambda each: (each["recall"] is None, each["recall"] or 0))
