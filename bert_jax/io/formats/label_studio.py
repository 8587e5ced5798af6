"""Turns a task of Label Studio's full JSON export into the rows of its JSON-MIN export."""

from typing import Any

# The column that is empty for a task which nobody has annotated.
ANNOTATION = "annotation_id"


def as_rows(record: dict[str, Any]) -> list[dict[str, Any]]:
    """One for each annotation, with a column for each control. Any other record stays as it is."""
    data, annotations = record.get("data"), record.get("annotations")
    if not (isinstance(data, dict) and isinstance(annotations, list)):
        return [record]
    try:
        done = [each for each in annotations if not each.get("was_cancelled")]
        task = data | {"id": record.get("id"), "annotator": None, ANNOTATION: None}
        return [task | _columns(each) for each in done] or [task]
    except (KeyError, TypeError, AttributeError):
        return [record]


def _columns(annotation: dict[str, Any]) -> dict[str, Any]:
    columns = {ANNOTATION: annotation.get("id", 0)}
    for result in annotation["result"]:
        value, name = result.get("value", {}), result.get("from_name")
        if "start" in value and "labels" in value:
            columns.setdefault(name, []).append(value)
        elif "start" not in value and (choices := value.get("choices")):
            columns[name] = choices[0] if len(choices) == 1 else {"choices": choices}
        elif "rating" in value or "number" in value:
            columns[name] = value.get("rating", value.get("number"))
    return columns
