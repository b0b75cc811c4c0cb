"""This Bento's models, and beside them a batched method on data frames."""

import pandas as pd

import bentobelt
from service import runners


class Frames(bentobelt.Runnable):
    @bentobelt.method(batch=bentobelt.Batching(max_size=8))
    def double(self, rows: pd.DataFrame) -> pd.DataFrame:
        """pandas aligns the new column by its index, which is how callers could get each other's values."""
        return rows.assign(y=pd.Series(2 * rows["x"].to_numpy()))


Service = bentobelt.service(*runners, Frames, name="soak", app=bentobelt.openai_app(runners))
