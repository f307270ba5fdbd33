"""Turns a finding into a test's failure."""

import re
from dataclasses import dataclass

from nightrig.parity import settings
from nightrig.parity.calls import Call
from nightrig.parity.findings import Finding, Status
from nightrig.parity.reproducer import describe_call, reproducer

_HEADLINES = {
    Status.WRONG: "wrong result",
    Status.ERROR: "error",
    Status.UNSUPPORTED: "unsupported call",
    Status.INCOMPARABLE: "nothing to compare",
}


@dataclass(frozen=True)
class Checked:
    call: Call
    finding: Finding
    device: str
    backward: bool
    mode: str

    def explain(self, label: str) -> str:
        """What failed and on which inputs. `label` names the reproducer, which this saves."""
        headline = f"{_HEADLINES[self.finding.status]} on {self.device}"
        lines = [
            f"{headline} in {self.call.name}: {self.finding.message}",
            f"call: {describe_call(self.call)}",
        ]
        if script := reproducer(self.call, self.finding, self.device, backward=self.backward, mode=self.mode):
            path = settings.artifacts() / f"repro-{re.sub(r'[^A-Za-z0-9_.-]', '_', label)[:200]}.py"
            path.write_text(script, encoding="utf-8")
            # A job's folder moves, so name the script as it is found beside the job's log.
            shown = f"artifacts/{path.name}" if path.parent.name == "artifacts" else path
            lines.append(f"reproduce: python {shown}")
        return "\n".join(lines)
