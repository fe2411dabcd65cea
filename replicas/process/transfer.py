"""What lets a launched engine hand a prompt's blocks to another, or pull them: NIXL."""

from dataclasses import dataclass
from typing import Any, Self

from prefixgate.config.models import ModelSettings


@dataclass(slots=True, frozen=True)
class Transfer:
    prefills: bool  # Else it decodes.
    lease_s: int
    local: bool  # All its partners are launched on this machine too.

    @classmethod
    def of(cls, model: ModelSettings, *, prefills: bool) -> Self | None:
        if model.prefill is None:
            return None
        partners = model if prefills else model.prefill_pool
        return cls(prefills, model.prefill.lease_s, not (partners and partners.run_elsewhere))

    def config(self, *, on_cpu: bool) -> dict[str, Any]:
        return {
            "kv_connector": "NixlConnector",
            "kv_role": "kv_producer" if self.prefills else "kv_consumer",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"kv_lease_duration": self.lease_s},
        } | ({"kv_buffer_device": "cpu"} if on_cpu else {})

    def env(self, *, on_cpu: bool) -> dict[str, str]:
        """Defaults. Neither the side channel nor UCX asks who connects, so both stay private."""
        env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
        if self.local:
            env["UCX_NET_DEVICES"] = "lo"
        return env | ({"UCX_TLS": "tcp,self"} if on_cpu and self.local else {})
