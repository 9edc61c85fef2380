"""A row's figures over the rounds, and what they come to."""

from dataclasses import asdict, dataclass, field, replace
from statistics import median

from measures import Setup
from rows import Row


@dataclass
class Series:
    """What one value of --adopt gave in each round."""

    figures: list[float] = field(default_factory=list)
    against: list[float] = field(default_factory=list)

    @property
    def score(self) -> float:
        """The median ratio, or the median figure if there is no peer, rounded as it is printed."""
        ratios = [figure / peer for figure, peer in zip(self.figures, self.against)]
        value = median(ratios or self.figures)
        # Adding zero turns -0.0 into 0.0.
        return round(value, decimals(value)) + 0


def decimals(score: float) -> int:
    return 3 if score < 0.2 else 2


class Result:
    def __init__(self, row: Row) -> None:
        self.row = row
        self.name = row.name
        self.series = {mode: Series() for mode in row.modes}

    def take_round(self, setup: Setup) -> None:
        # A virtual machine's cores move, and figures with them. So the peer runs between the two runs that it divides.
        peer = self.row.peer
        against = None
        for mode, series in self.series.items():
            own = replace(setup, adopt=mode)
            series.figures.append(self.row.measure(own))
            if peer:
                against = peer.measure(own) if against is None or peer.has_tiers else against
                series.against.append(against)

    @property
    def is_met(self) -> bool:
        goal = self.row.goal
        return goal is not None and all(goal.is_met_by(self.series[mode].score) for mode in goal.modes)

    def as_json(self) -> dict[str, object]:
        row = self.row
        return {
            "name": row.name,
            "unit": row.unit,
            "against": row.peer.name if row.peer else None,
            "goal": asdict(row.goal) | {"met": self.is_met} if row.goal else None,
            "modes": {mode: {"score": series.score} | asdict(series) for mode, series in self.series.items()},
        }
