"""What a column's name says of it, in English."""

import re

_PERSON = (
    "applicant|borrower|candidate|client|customer|defendant|employee|member|patient|person"
    "|respondent|student|subject|user"
)
PERSONAL = (  # a person's name, or a way to reach them
    rf"((first|last|middle|given|family|full|sur|fore|user|{_PERSON}) ?)?name|first|last"
    r"|(.* )?(e ?mail|phone|telephone|ssn|passport|iban)( address| number| no)?"
)
KEY = rf"(.* )?(id|uid|uuid|guid|key)|id .*|index|unnamed \d+|({_PERSON})( number| no| nr| num)?"
CODE = r"((?!(of|at|in|per|by) )\w+ )*(zip|zipcode|postcode|postal|plz|fips|naics|icd|code)( \d+)?"
OWNED = rf"{KEY}|(.* )?({_PERSON}|holder|owner|account|card|name|number|no|nr|num)"  # by a person
QUANTITY = (
    r"(.* )?(age|salary|pay|wages?|income|price|cost|amount|balance|score|count|total|hours|days"
    r"|weeks|months|years?)"
)
RANK = r"(.* )?(rank|ranking|position|place|standing|percentile)( .*)?"

# `account_age` and `age_at_first_arrest` are not set at birth, so only these words may be added.
_QUALIFIER = (
    rf"{_PERSON}|s|is|in|of|the|years?|yrs|cat|category|group|band|bin|bracket|range|code|label"
    r"|binary|over|under|above|below|squared|sq|\d+|current|derived|legal|self|reported|cust|driver"
    r"|holder|owner"
)
_TRAITS = {
    "age": (
        r"age( at (application|admission|baseline|intake|interview|screening))?|agegroup|dob|yob"
        r"|(birth|born) ?(date|day)|birthyear|(date|days) (birth|born)|birth"
    ),
    "sex": r"sex|gender|male|female|(sex|gender)( assigned)? at birth",
    "race": r"race|race ethnicity|white|black|asian|caucasian|african american",
    "ethnicity": r"ethnicity|ethnic( origin)?|hispanic|latino",
    "birthplace": (
        r"(birth|native) ?(country|place)|(country|place) (birth|origin)|national origin"
        r"|foreign born|born( \w+)?"
    ),
}
# What may follow a trait in the name of a one-hot column. `sex_offence` is none.
_PEOPLES = (
    r".*(white|black|asian|hispanic|latin|other|native|indian|islander|amer|caucasian|mixed|multi"
    r"|mexican|puerto|unknown|more).*|\w"
)
_LEVELS = {
    "sex": r"\w|male|female|man|woman|other|unknown|non ?binary|non",
    "race": _PEOPLES,
    "ethnicity": _PEOPLES,
    "birthplace": r".+",
}


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def says(pattern: str, name: str) -> bool:
    """Whether a name's words fit one of the patterns above."""
    return bool(re.fullmatch(pattern, " ".join(_words(name))))


def birth_trait(name: str, *, flag: bool = False) -> str | None:
    """The trait set at birth that it names. A `flag` may add a level, as `race_Other` does."""
    words = " ".join(word for word in _words(name) if not re.fullmatch(_QUALIFIER, word))
    for trait, pattern in _TRAITS.items():
        level = f"( ({_LEVELS[trait]}))?" if flag and trait in _LEVELS else ""
        if re.fullmatch(f"({pattern}){level}", words):
            return trait
    return None
