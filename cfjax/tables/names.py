"""What a column's name says of it, in English."""

import re

_PERSON = (
    "applicant|borrower|candidate|client|customer|defendant|employee|member|patient|person"
    "|respondent|student|subject|user"
)
_PERSONAL = (
    rf"((first|last|middle|given|family|full|sur|fore|user|{_PERSON}) ?)?name|first|last"
    r"|(.* )?(e ?mail|phone|telephone|ssn|passport|iban)( address| number| no)?"
)
_KEY = rf"(.* )?(id|uid|uuid|guid|key)|id .*|index|unnamed \d+|({_PERSON})( number| no| nr| num)?"
_CODE = r"(.* )?(zip|zipcode|postcode|postal|plz|fips|naics|icd|code)( .*)?"
_RANK = r"(.* )?(rank|ranking|position|place|standing|percentile)( .*)?"

# `account_age` and `age_at_first_arrest` are not set at birth, so only these words may be added.
_QUALIFIER = (
    rf"{_PERSON}|s|is|in|of|the|years?|yrs|cat|category|group|band|bin|bracket|range|code|label"
    r"|binary|over|under|above|below|squared|sq|\d+"
)
_TRAITS = {
    "age": r"age|agegroup|dob|yob|(birth|born) ?(date|day|year)|(date|year) (birth|born)",
    "sex": r"sex|gender|male|female|(sex|gender)( assigned)? at birth",
    "race": r"race|race ethnicity|white|black|asian|caucasian|african american",
    "ethnicity": r"ethnicity|ethnic( origin)?|hispanic|latino",
    "birthplace": (
        r"(birth|native) ?(country|place)|(country|place) (birth|origin)|national origin"
        r"|foreign born|born( \w+)?"
    ),
}


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def _says(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, " ".join(_words(name))))


def is_personal(name: str) -> bool:
    """Whether it is a person's name, or a way to reach them."""
    return _says(_PERSONAL, name)


def is_key(name: str) -> bool:
    """Whether it is an ID, of a person or of anything else."""
    return _says(_KEY, name)


def is_code(name: str) -> bool:
    """Whether its numbers stand for places or kinds."""
    return _says(_CODE, name)


def is_rank(name: str) -> bool:
    """Whether its numbers are places in an order."""
    return _says(_RANK, name)


def birth_trait(name: str, *, flag: bool = False) -> str | None:
    """The trait set at birth that it names. A `flag` may add a level, as `race_Other` does."""
    words = [word for word in _words(name) if not re.fullmatch(_QUALIFIER, word)]
    for trait, pattern in _TRAITS.items():
        is_level = flag and trait != "age" and re.match(f"({pattern}) ", " ".join(words))
        if is_level or re.fullmatch(pattern, " ".join(words)):
            colour = words[0] in ("white", "black") and len(words) > 1  # as in `white_collar`
            return None if colour else trait
    return None
