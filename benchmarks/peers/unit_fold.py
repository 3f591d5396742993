"""The plain loop's step, for engines that hand over one unit's stored state at a time."""

from collections import defaultdict

# experiment -> variant -> units, converted, then three power sums each for orders, revenue, errors and clicks
arms: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0] * 14))
Enrolments = dict[str, list]  # experiment -> [variant, orders, revenue, errors, clicks]
COLUMNS = {"error": (3, 8), "click": (4, 11)}


def fold(event: dict, enrolments: Enrolments) -> bool:
    """Whether `enrolments` changed, and so must be stored."""
    name = event["event"]
    if name == "exposure":
        experiment = event["experiment"]
        if experiment in enrolments:
            return False
        enrolments[experiment] = [event["variant"], 0, 0.0, 0, 0]
        arms[experiment][event["variant"]][0] += 1
    elif name == "purchase":
        value = event["value"]
        for experiment, totals in enrolments.items():
            sums, count, old = arms[experiment][totals[0]], totals[1], totals[2]
            totals[1] = count + 1
            totals[2] = new = old + value
            if not count:
                sums[1] += 1
            sums[2] += 1
            sums[3] += 2 * count + 1
            sums[4] += 3 * count * (count + 1) + 1
            sums[5] += value
            sums[6] += new * new - old * old
            sums[7] += new * new * new - old * old * old
    else:
        column, first = COLUMNS[name]
        second, third = first + 1, first + 2
        for experiment, totals in enrolments.items():
            sums, count = arms[experiment][totals[0]], totals[column]
            totals[column] = count + 1
            sums[first] += 1
            sums[second] += 2 * count + 1
            sums[third] += 3 * count * (count + 1) + 1
    return bool(enrolments)


def report(part: str, events: int) -> dict:
    rows = [[experiment, variant, sums] for experiment, variants in arms.items() for variant, sums in variants.items()]
    return {"part": part, "events": events, "arms": rows}
