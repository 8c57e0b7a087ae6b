"""Parses numbers as people write them: in scientific notation, with a word such as "million", and with a unit."""

import re
from decimal import Decimal
from typing import NamedTuple

NUMBER = r"(?:(?<![\w)])-)?(?:\\?\$)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/[1-9]\d*)?"
_EXPONENT = (
    r"(?:[eE][-+]?\d{1,3}(?!\w|\.\d)"
    r"| ?(?:\\times|\\cdot|[x*\u00d7]) ?10 ?(?:\^|\*\*) ?(?:[{(][-+]?\d{1,3}[})]|[-+]?\d{1,3}(?!\d)))"
)
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = "|".join(_SCALES)
# Each unit's symbol, and then its other names, which may also end in "s".
_UNIT_NAMES = """mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, nm,
    in inch inche, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce,
    mL ml milliliter millilitre, L liter litre, ms, s sec second, min minute, h hr hour, day, week, month, year,
    Hz hertz, kHz, MHz, N newton, kN, J joule, kJ, kcal, erg, eV, keV, MeV, GeV, W watt, kW, kWh, V volt, A amp ampere,
    C coulomb, K kelvin, M, mol mole, Pa pascal, kPa, atm, \u03a9 ohm, \u00b0C, \u00b0F, a.m, p.m"""
_UNITS = {name: names.split()[0] for names in _UNIT_NAMES.split(",") for name in names.split()}
_UNITS |= {name + "s": symbol for name, symbol in _UNITS.items() if name != symbol or name == "lb"}
_UNITS |= {"mph": "mi/h", "kph": "km/h"}
_UNAMBIGUOUS_UNIT = "|".join(re.escape(name) for name in _UNITS if len(name) > 1 and name != "in")
_SIMPLE_UNIT = rf" (?:{_UNAMBIGUOUS_UNIT})\b(?![/^\u00b2\u00b3]| (?:per|an?|squared|cubed)\b)"
IN_PROSE = rf"{NUMBER}{_EXPONENT}?(?:%|(?: (?:{_SCALE})\b)?(?:{_SIMPLE_UNIT})?)"
_QUANTITY = re.compile(
    rf"(?P<number>{NUMBER})(?P<exponent>{_EXPONENT})?(?P<gap> ?)(?:(?P<scale>{_SCALE})\b ?)?(?P<unit>.*)"
)
_NOT_A_UNIT = re.compile(
    r"\b(?:dozen|squared|cubed|halves|thirds|quarters|fourths|fifths|tenths|or|and|to|not|pi|sqrt|sin|cos|tan|log)\b"
)


class Quantity(NamedTuple):
    value: str  # the number written out in digits, or the entire text if it is not a number
    unscaled: str  # the same, ignoring a scale word such as "million"
    unit: str = ""

    @classmethod
    def of(cls, text: str) -> "Quantity":
        found = _QUANTITY.fullmatch(_plain(text))
        if not found or not found["number"] or not _is_unit(unit := found["unit"], bool(found["gap"])):
            return cls(text, text)
        number = re.sub(r"[\\$,]", "", found["number"])
        if not (found["exponent"] or found["scale"]):
            return cls(number, number, unit)
        if "/" in number:
            return cls(text, text)
        unscaled = Decimal(number).scaleb(int(re.findall(r"[-+]?\d+", found["exponent"] or "0")[-1]))
        return cls(f"{unscaled.scaleb(_SCALES.get(found['scale'], 0)):f}", f"{unscaled:f}", unit)

    def has_other_unit(self, other: "Quantity") -> bool:
        """Whether the units conflict. A missing unit does not, nor does another noun for the thing that is counted."""
        if all(symbols := [_symbols(self.unit), _symbols(other.unit)]):
            return symbols[0] != symbols[1]
        own, others = ({word.rstrip("s") for word in re.findall(r"\w+", each.unit.lower())} for each in (self, other))
        return bool(own & others and own - others and others - own)  # as in "units left" and "units right"


def _plain(text: str) -> str:
    text = re.sub(r"\\(?:text|mathrm|mbox)\{([^{}]*)\}", r" \1", text).replace(r"\Omega", " \u03a9")
    text = re.sub(r"(?:\\[ ,;!]|[\s~])+", " ", text)
    return re.sub(r" ?(?:\^\{?\\circ\}?|\u00b0) ?", " \u00b0", text).strip().rstrip(".")


def _is_unit(text: str, after_space: bool) -> bool:
    if _symbols(text):
        return after_space or (len(text) > 1 and text != "mg")  # else they are variables
    words = re.fullmatch(r"\(?[^\W\d_]{3,}(?: [^\W\d_]{2,})*\)?", text)
    return text in ("", "\u00b0") or bool(words and after_space and not _NOT_A_UNIT.search(text))


def _symbols(unit: str) -> list[tuple[str, int]]:
    """Returns each symbol with its power, or an empty list if any part of the unit is unknown."""
    unit = re.sub(r"[{}()]", "", unit).replace("\u00b2", "^2").replace("\u00b3", "^3").replace(" per ", "/")
    unit = re.sub(r"cubic (\w+)", r"\1^3", re.sub(r"(?:square|sq\.?) (\w+)", r"\1^2", unit))
    found, sign = [], 1
    for part in unit.replace("/", " / ").replace(r"\cdot", " ").split():
        name, _, power = part.partition("^")
        if part == "/":
            sign = -1
        elif name not in _UNITS or not re.fullmatch(r"(?:-?\d)?", power):
            return []
        else:
            above, _, below = _UNITS[name].partition("/")
            found += [(above, sign * int(power or 1))] + ([(below, -sign)] if below else [])
    return sorted(found)
