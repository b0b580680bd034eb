import pytest
from pydantic import ValidationError

from hotloop.memory.events import EventLog, Notice, PhaseTimed, phase_seconds, read_events


def test_a_line_cut_by_a_kill_costs_only_itself(tmp_path):
    path = tmp_path / "events.jsonl"
    EventLog(path, "other").append(Notice(text="not ours"))
    EventLog(path, "run").append(Notice(text="one\n\u2028é"))
    path.write_bytes(path.read_bytes() + '{"version":1,"kind":"notice","text":"é'.encode()[:-1])

    heard = []
    EventLog(path, "run", heard.append).append(Notice(text="two"))
    assert [event.text for event in heard] == ["one\n\u2028é", "two"]
    assert len(list(read_events(path))) == 3


def test_another_version_is_not_misread(tmp_path):
    path = tmp_path / "events.jsonl"
    path.write_text('{"version":2,"kind":"notice","text":"x"}\n')
    with pytest.raises(ValidationError, match="version"):
        list(read_events(path))


def test_parallel_work_counts_once_in_a_phase():
    spans = [
        ("write", 13.0, 3.0),
        ("write", 12.0, 1.0),
        ("write", 14.0, 2.0),
        ("write", 21.0, 1.0),
        ("tune", 13.0, 2.0),
    ]
    events = [PhaseTimed(phase=phase, at=end, seconds=seconds) for phase, end, seconds in spans]
    assert phase_seconds(events) == {"write": 5.0, "tune": 2.0}
