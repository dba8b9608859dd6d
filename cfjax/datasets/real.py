"""The two real tables. `data/README.md` gives their sources, terms and preparation."""

from importlib import resources

import pandas as pd


def law() -> pd.DataFrame:
    """Law School (Wightman, 1998; prepared by Kusner et al., 2017): 21,791 students.

    The columns are `race`, `sex`, `lsat`, `ugpa` (undergraduate average), `zfya` (standardised
    first-year average, the usual label) and `first_pf` (passed the bar at the first attempt).

    Returns:
        A row for each student. Text columns are categorical.

    Examples:
        >>> from cfjax import datasets
        >>> datasets.law().shape
        (21791, 6)

    References:
        Wightman, *LSAC National Longitudinal Bar Passage Study*, 1998.

        Kusner, Loftus, Russell and Silva, *Counterfactual Fairness*, 2017.
    """
    return _read("law")


def adult(*, binary: bool = False) -> pd.DataFrame:
    """Adult (Becker and Kohavi, 1996; CC BY 4.0): 48,842 people, with the label `income`.

    The first 32,561 rows are the UCI training file. Unknown cells are missing values.

    Args:
        binary: Gives the fairness papers' version: `sex`, `income` and nine flags, with no
            missing values. An unknown cell counts as not being the level that a flag names.

    Returns:
        A row for each person. Text columns are categorical.

    Examples:
        >>> from cfjax import datasets
        >>> datasets.adult(binary=True).shape
        (48842, 11)

    References:
        Becker and Kohavi, *Adult*, UCI Machine Learning Repository, 1996.
    """
    frame = _read("adult")
    if not binary:
        return frame
    return pd.DataFrame(
        {
            "sex": frame["sex"],
            "age_over_37": frame["age"] > 37,
            "white": frame["race"] == "White",
            "born_in_us": frame["native_country"] == "United-States",
            "private_sector": frame["workclass"] == "Private",
            "some_college": frame["education_num"] >= 10,
            "not_married": frame["marital_status"] != "Married-civ-spouse",
            "not_craft_repair": frame["occupation"] != "Craft-repair",
            "not_in_family": frame["relationship"] == "Not-in-family",
            "hours_over_40": frame["hours_per_week"] > 40,
            "income": frame["income"],
        }
    )


def _read(name: str) -> pd.DataFrame:
    with (resources.files("cfjax.datasets") / "data" / f"{name}.csv.xz").open("rb") as file:
        frame = pd.read_csv(file, compression="xz")
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude=["number", "bool"]), "category"))
