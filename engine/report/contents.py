"""All that a report holds, worked out with one reading of each model's scores."""

from collections import Counter
from collections.abc import Sequence

import polars as pl

from oodlake.measuring.layout import Layout
from oodlake.report.agreement import agreement, sample_scores
from oodlake.report.contests import contests_of
from oodlake.report.figure import Figure
from oodlake.report.findings import judge_findings
from oodlake.report.mistakes import Gallery, worst_mistakes
from oodlake.report.outlines import outline
from oodlake.report.ranking import rank_detectors, recommend
from oodlake.report.score_figures import agreement_figures, score_figures
from oodlake.report.trends import trend_figures, trend_points
from oodlake.results import Results, load_results
from oodlake.results.results import Where
from oodlake.tables.lookup import Lookup

# Many lines are hard to tell apart, so past _MOST_SHOWN detectors only a few start out shown.
_MOST_SHOWN, _FEW = 12, 6


class Report:
    """A study's `recommendations`, `ranking` and `findings` as frames, and its `figures` by name.

    `tpr` is one of the study's, by default its first.
    """

    def __init__(self, results: Results | Where, tpr: float | None = None) -> None:
        self.results = results = load_results(results)
        self.lookup = lookup = Lookup(results, tpr)
        self.galleries: list[Gallery] = []
        rankings, outlines, samples = [], [], []
        for model in lookup.detectors:
            layout = Layout(results.scored_sets(model), results.info)
            contests = contests_of(layout, lookup)
            rankings.append(rank_detectors(layout, contests, lookup))
            outlines.append(outline(layout, contests, lookup))
            samples.append(sample_scores(layout, lookup))
            leaders = dict(recommend(rankings[-1]).select("images", "detector").rows())
            self.galleries += worst_mistakes(layout, contests, leaders, lookup)
        self.ranking = pl.concat(rankings)
        self.recommendations = recommend(self.ranking)
        drawn = {name: pl.concat(each[name] for each in outlines) for name in outlines[0]}
        points = trend_points(lookup)
        self.findings = judge_findings(points, drawn["separations"], lookup)
        shown = {model: self._worth_showing([model]) for model in lookup.detectors}
        overall = self._worth_showing(list(lookup.detectors))
        self.figures: dict[str, Figure] = {
            **trend_figures(points, lookup, overall),
            **score_figures(drawn, lookup, shown),
            **agreement_figures(agreement(samples), lookup, self._to_compare(overall)),
        }

    def _worth_showing(self, models: Sequence[str]) -> list[str]:
        """The baseline, then those that lead most often, then the runners-up; in study order."""
        known = list(dict.fromkeys(name for m in models for name in self.lookup.detectors[m]))
        if len(known) <= _MOST_SHOWN:
            return known
        places = self.ranking.filter(pl.col("model").is_in(models)).with_columns(
            place=pl.int_range(pl.len()).over("model", "images")
        )
        merit = Counter({"msp": len(places) + 1.0})
        for detector, place in places.select("detector", "place").rows():
            merit[detector] += 4.0**-place
        chosen = sorted(known, key=lambda name: -merit[name])[:_FEW]
        return [name for name in known if name in chosen]

    def _to_compare(self, otherwise: Sequence[str]) -> list[str]:
        """Bitterwolf et al. ask whether an outlier-exposed model's msp ranks as others' s3 does."""
        asked = [d.alias for d in self.lookup.info.detectors if d.name in ("msp", "s3")]
        return list(dict.fromkeys(asked or otherwise[:1]))
