"""Simulated tables of flags, counts and categories, in the form of those in `tables`."""

import numpy as np
from scipy import special, stats

from experiments._problems.tables import Columns, Noise, Recipe, category, count


def _in_turn(levels: str, logits: list, u: Noise) -> np.ndarray:
    """A category that one uniform number picks, where `category` has a Gumbel for each level."""
    below = special.softmax(np.broadcast_arrays(*logits), axis=0).cumsum(axis=0)[:-1]
    return np.array(levels.split())[np.sum(special.ndtr(u()) > below, axis=0)]


def flags(g: np.ndarray, u: Noise) -> Columns:
    """Six flags in a chain."""
    columns, last = {}, np.zeros(g.shape)
    for k, shift in enumerate([0.9, 0.4, 0, 0.6, -0.5, 0.3]):
        columns[f"flag{k}"] = last = shift * g + 0.8 * last + u() > 0.6
    weights = [0.8, 0.5, 0.6, 0.7, -0.6, 0.4]
    return columns, sum(w * x for w, x in zip(weights, columns.values(), strict=True)) + 0.3 * g


def arrests(g: np.ndarray, u: Noise) -> Columns:
    """Skewed counts with a hidden common cause, and an age that goes with nothing else."""
    age, hidden = np.round(18 + 12 * np.exp(0.6 * u())), u()
    early = count(np.exp(-1.5 + 0.6 * g + 0.6 * hidden), u)
    priors = count(np.exp(0.3 + 0.55 * g + 0.7 * hidden + 0.01 * (age - 30)), u)
    felony = 0.3 * g + 0.15 * np.minimum(priors, 5) + u() > 0.3
    mean = 0.9 * np.log1p(priors) + 0.3 * np.minimum(early, 3) + 0.3 * felony - 0.03 * age
    return {"age": age, "early": early, "priors": priors, "felony": felony}, mean + 0.15 * g


def jobs(g: np.ndarray, u: Noise) -> Columns:
    """Categories of both couplings, a grade and a continuous score, with three groups."""
    school = np.digitize(0.5 * g + u(), [-0.5, 0.5, 1.5])
    job = category("care shop office craft", [0, 0.3 * g, 0.6 * school - 1, 0.7 * g - 0.5], u)
    terms = _in_turn("full part casual", [0.5 * g + (job == "office"), 0, -0.3], u)
    score = 0.3 * school + u()
    mean = 0.4 * school + 0.9 * (job == "craft") + 0.6 * (job == "office") + 0.8 * (terms == "full")
    return {"school": school, "job": job, "terms": terms, "score": score}, mean + 0.4 * score


def loans(g: np.ndarray, u: Noise) -> Columns:
    """A small credit table, with a minority of 30%."""
    account = np.digitize(-0.7 * g + u(), [-1, -0.2, 0.7])
    home = category("rent own family", [0.6 * g, 0.4 * account - 0.3, -0.6], u)
    saver = 0.3 * account - 0.4 * g + u() > 0.6
    late = count(np.exp(-0.2 + 0.4 * g - 0.3 * account), u)
    purpose = category("car goods study", [0, 0.2, 0.4 * g - 0.5], u)
    amount = np.round(3000 * np.exp(0.3 * (purpose == "car") + 0.5 * u()))
    mean = 0.5 * account + 0.6 * (home == "own") + 0.5 * saver - 0.4 * late - amount / 5000
    columns = {"account": account, "home": home, "saver": saver, "late": late, "purpose": purpose}
    return columns | {"amount": amount}, mean - 0.2 * g


def ratings(g: np.ndarray, u: Noise) -> Columns:
    """Five answers on a five-point scale, which all reflect one latent that the group shifts."""
    latent = 0.8 * g + u()
    loadings = [0.9, 0.7, 0.8, 0.5, 0.6]
    answers = [np.digitize(w * latent + 0.7 * u(), [-1, -0.2, 0.6, 1.4]) + 1 for w in loadings]
    mean = 0.25 * sum(answers) + 0.5 * (answers[0] == 5)
    return {f"answer{k}": x for k, x in enumerate(answers)}, mean


def clinic(g: np.ndarray, u: Noise) -> Columns:
    """Conditions, visits and a plan, which act on the label through products."""
    age = np.round(50 + 12 * u()).clip(18, 90)
    smoker = 0.6 * g + u() > 0.8
    chronic = 0.04 * (age - 50) + 0.7 * smoker + 0.4 * g + u() > 0.7
    plan = _in_turn("none public private", [0.8 * g - 0.8, 0.3 * chronic, 0.4 - 0.6 * g], u)
    visits = count(np.exp(0.4 + 0.7 * chronic - 0.6 * (plan == "none")), u)
    mean = chronic * (1 + 0.6 * smoker) + 0.15 * visits - 0.8 * (plan == "private") + 0.02 * age
    columns = {"age": age, "smoker": smoker, "chronic": chronic, "plan": plan, "visits": visits}
    return columns, mean + 0.2 * g


def admissions(g: np.ndarray, u: Noise) -> Columns:
    """Passes out of six, a school and two flags, with three groups of unequal size."""
    shift = np.array([0, -0.7, 0.5])[g]
    school = category("state grammar private", [0.5, 0.6 * shift, shift - 0.5], u)
    tutor = 0.5 * shift + 0.8 * (school == "private") + u() > 0.7
    chance = special.expit(0.5 * shift + 0.5 * tutor + 0.4 * (school != "state") + 0.5 * u())
    passes = stats.binom.ppf(special.ndtr(u()), 6, chance).astype(int)
    music = 0.4 * shift + u() > 0.5
    mean = 0.4 * passes + 0.5 * (school == "grammar") + 0.4 * music + 0.3 * tutor + 0.2 * shift
    return {"school": school, "tutor": tutor, "passes": passes, "music": music}, mean


def tenants(g: np.ndarray, u: Noise) -> Columns:
    """A district of eight, flags and a count that is mostly 0, with a minority of a quarter."""
    wealth = np.linspace(-1, 1, 8)
    district = category("a b c d e f g h", [-1.1 * g * w for w in wealth], u)
    level = wealth[np.searchsorted(list("abcdefgh"), district)]
    employed = 0.5 * level - 0.3 * g + u() > -0.6
    notices = (0.5 * g - 0.6 * employed + u() > 0.4) * (1 + count(np.full(g.shape, 0.7), u))
    guarantor = 0.6 * level - 0.4 * g + u() > 0.3
    mean = 0.8 * level + 0.9 * employed - 0.5 * notices + 0.5 * guarantor
    columns = {"district": district, "employed": employed, "notices": notices}
    return columns | {"guarantor": guarantor}, mean


def hiring(g: np.ndarray, u: Noise) -> Columns:
    """A degree, a field of five, internships and two flags, in a table of 2,000."""
    degree = np.digitize(0.5 * g + u(), [-0.4, 0.9])
    logits = [0, 0.7 * g - 0.3, 0.2 * degree, -0.5 * g, 0.4 * g + 0.3 * degree - 0.8]
    field = category("arts tech law care finance", logits, u)
    placements = count(np.exp(-0.4 + 0.3 * degree + 0.35 * g), u)
    referred = 0.6 * g + 0.3 * np.minimum(placements, 2) + u() > 1
    pause = -0.7 * g + u() > 0.5
    pays = 0.9 * (field == "tech") + 0.7 * (field == "finance") + 0.4 * (field == "law")
    mean = 0.4 * degree + pays + 0.25 * placements + 0.7 * referred - 0.6 * pause + 0.2 * g
    columns = {"degree": degree, "field": field, "placements": placements}
    return columns | {"referred": referred, "pause": pause}, mean


def drivers(g: np.ndarray, u: Noise) -> Columns:
    """Overdispersed claims, a car and a mileage band, and an age that the group does not change."""
    age = np.round(18 + 60 * special.ndtr(u()))
    car = _in_turn("small family van sports", [0.5 - 0.6 * g, 0.6, 0.5 * g - 0.6, 0.8 * g - 1], u)
    miles = np.digitize(0.5 * g + 0.6 * (car == "van") + u(), [-0.8, 0, 0.8, 1.6])
    rate = np.exp(-1 + 0.2 * miles + 0.5 * (car == "sports") + 0.2 * g + 0.5 * (age < 25))
    claims = stats.nbinom.ppf(special.ndtr(u()), 2, 2 / (2 + rate)).astype(int)
    points = 0.6 * g + 0.4 * (claims > 0) + u() > 1.1
    mean = 0.5 * np.minimum(claims, 4) + 0.2 * miles + 0.8 * (car == "sports") + 0.7 * points
    columns = {"age": age, "car": car, "miles": miles, "claims": claims, "points": points}
    return columns, mean + 15 / age


def benefits(g: np.ndarray, u: Noise) -> Columns:
    """Eight flags with two hidden common causes, and a label that needs some together."""
    need, access = 0.7 * g + u(), -0.5 * g + u()
    needs = [0.8 * need + u() > cut for cut in (0, 0.4, 0.8, 1.2)]
    means = [0.8 * access - 0.3 * needs[0] + u() > cut for cut in (-0.9, -0.4, 0, 0.5)]
    mean = 0.4 * sum(needs) - 0.35 * sum(means) + 0.7 * (needs[1] & ~means[1])
    return {f"flag{k}": x for k, x in enumerate([*needs, *means])}, mean


def pupils(g: np.ndarray, u: Noise) -> Columns:
    """Four groups, a track, grades, absences, and a test score that is continuous."""
    shift = np.array([0, 0.6, -0.6, -0.2])[g]
    meals = -0.8 * shift + u() > 0.5
    track = category("basic general academic", [0.5 * meals, 0.3, 0.9 * shift], u)
    absences = count(np.exp(1 + 0.4 * meals - 0.25 * shift), u)
    grade = np.digitize(
        0.4 * shift + 0.6 * (track == "academic") - 0.1 * absences + u(), [-1.2, -0.4, 0.4, 1.2]
    )
    test = 0.3 * grade + 0.2 * shift + u()
    mean = 0.4 * grade + 0.3 * test + 0.7 * (track == "academic") - 0.1 * absences - 0.4 * meals
    columns = {"meals": meals, "track": track, "absences": absences, "grade": grade}
    return columns | {"test": test}, mean


def accounts(g: np.ndarray, u: Noise) -> Columns:
    """A small table with a minority of a fifth: cards, an overdraft, tenure and a channel."""
    tenure = np.digitize(-0.6 * g + u(), [-1, 0, 1])
    cards = stats.binom.ppf(special.ndtr(u()), 4, special.expit(0.4 * tenure - 0.7 * g - 0.6))
    overdrawn = 0.7 * g - 0.2 * tenure + u() > 0.4
    channel = category("branch web phone", [0.8 * g, 0.3 * cards, -0.3], u)
    mean = 0.45 * tenure + 0.3 * cards - 1.1 * overdrawn + 0.5 * (channel == "web") - 0.3 * g
    return {"tenure": tenure, "cards": cards, "overdrawn": overdrawn, "channel": channel}, mean


# `Repair` was tuned on these.
TUNING = {
    "flags": Recipe(flags, 4_000, (0.5, 0.5), "graph"),
    "arrests": Recipe(arrests, 6_000, (0.4, 0.6), "latent"),
    "jobs": Recipe(jobs, 3_000, (0.5, 0.3, 0.2), "graph"),
    "loans": Recipe(loans, 1_500, (0.7, 0.3), "graph"),
    "ratings": Recipe(ratings, 5_000, (0.55, 0.45), "latent"),
    "clinic": Recipe(clinic, 8_000, (0.6, 0.4), "graph"),
    "admissions": Recipe(admissions, 4_000, (0.5, 0.3, 0.2), "graph"),
    "tenants": Recipe(tenants, 3_000, (0.75, 0.25), "graph"),
}
# These were written once it was fixed.
HELD_OUT = {
    "hiring": Recipe(hiring, 2_000, (0.45, 0.55), "graph"),
    "drivers": Recipe(drivers, 8_000, (0.5, 0.5), "graph"),
    "benefits": Recipe(benefits, 5_000, (0.65, 0.35), "latent"),
    "pupils": Recipe(pupils, 4_000, (0.4, 0.25, 0.2, 0.15), "graph"),
    "accounts": Recipe(accounts, 1_500, (0.8, 0.2), "graph"),
}
TABLES = TUNING | HELD_OUT
