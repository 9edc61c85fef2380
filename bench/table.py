"""The results as a Markdown table, and its place in a page."""

from statistics import median

from results import Result, Series, decimals
from rows import ADOPTING, BOTH, DEFAULT

HEADINGS = ["measure", "against", "default", "`--adopt auto`", "goal"]
GOAL_MODES = {DEFAULT: "", ADOPTING: " with `--adopt auto`", BOTH: " in both columns"}
BEGIN = "<!-- scripts/bench --docs writes from here -->\n"
END = "<!-- to here -->\n"


def describe_figures(figures: list[float], unit: str) -> str:
    figure = median(figures)
    return f"{figure:.0f} {unit}" if figure >= 100 else f"{figure:.3g} {unit}"


def describe_series(series: Series, unit: str) -> str:
    score = f"{series.score:.{decimals(series.score)}f}"
    return f"{score} × ({describe_figures(series.figures, unit)})" if series.against else f"{score} {unit}".strip()


def describe_goal(result: Result) -> str:
    goal = result.row.goal
    if not goal:
        return ""
    bound = f"at least {goal.at_least:g}" if goal.at_most is None else f"at most {goal.at_most:g}"
    unit = "×" if result.row.peer else result.row.unit
    return f"{bound} {unit}".strip() + GOAL_MODES[goal.modes] + (": met" if result.is_met else ": **missed**")


def cells(result: Result) -> list[str]:
    row = result.row
    against = f"{row.peer.name}, {describe_figures(result.series[row.modes[0]].against, row.unit)}" if row.peer else ""
    modes = [describe_series(result.series[mode], row.unit) if mode in row.modes else "" for mode in BOTH]
    return [row.name, against, *modes, describe_goal(result)]


def table(results: list[Result]) -> str:
    heading, *lines = (f"| {' | '.join(line)} |\n" for line in [HEADINGS, *map(cells, results)])
    return heading + "|---" * len(HEADINGS) + "|\n" + "".join(lines)


def has_place(page: str) -> bool:
    return END in page.partition(BEGIN)[2]


def placed_in(page: str, text: str) -> str:
    before, _, rest = page.partition(BEGIN)
    return f"{before}{BEGIN}\n{text}\n{END}{rest.partition(END)[2]}"
