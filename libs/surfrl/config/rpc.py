"""Where the services are, and how they talk."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from surfrl.config.section import Free, Section
from surfrl.errors import InputError
from surfrl.host.addresses import join_address, split_address

BY_DNS, BY_FILE = "dns+", "file+"


def _check_address(address: str) -> str:
    split_address(address)
    return address


def _check_replicas(entry: str) -> str:
    if not entry.startswith(BY_FILE):
        split_address(entry.removeprefix(BY_DNS))
    return entry


def _as_list(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value or ()


Address = Annotated[str, AfterValidator(_check_address)]
Replicas = Annotated[str, AfterValidator(_check_replicas)]
Addresses = Annotated[tuple[Replicas, ...], BeforeValidator(_as_list)]


class ServicesConfig(Section):
    """Addresses of services that are already running. `surfrl train` starts the others."""

    coordinator: Free[Address | None] = None
    """The coordinator, as host:port."""
    inference: Free[Addresses] = ()
    """The inference replicas. `dns+NAME:PORT` stands for every address of that name, and
    `file+PATH` for those in a file; both are read again every two seconds."""
    learner: Free[Address | None] = None
    """The learner's first rank."""
    checkpoints: Free[Address | None] = None
    """The store."""
    browsers: Free[Addresses] = ()
    """The browser nodes, written in the same ways."""

    def store_address(self) -> str:
        if self.checkpoints is None:
            raise InputError("This service needs the store. Add services.checkpoints=HOST:PORT.")
        return self.checkpoints


class RpcConfig(Section):
    """How services listen and call. The token comes from `SURFRL_TOKEN`."""

    host: Free[str] = "127.0.0.1"
    """The interface to listen on. Any but loopback needs a token."""
    patience_seconds: Free[float] = Field(default=900, gt=0)
    """How long a service may be away, or still loading, before the run stops."""
    frozen_seconds: Free[float] = Field(default=120, gt=0)
    """`surfrl train` restarts a service of its own that fails health checks for this long."""
    certificate: Free[Path | None] = None
    """This process's TLS certificate (PEM). Setting it turns TLS on."""
    key: Free[Path | None] = None
    """The certificate's private key (PEM)."""
    authority: Free[Path | None] = None
    """The certificate authority that peers are checked against (PEM)."""
    mutual: Free[bool] = False
    """Whether clients must show a certificate too."""

    @model_validator(mode="after")
    def _whole_tls(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("set rpc.certificate and rpc.key together")
        if self.mutual and not (self.certificate and self.authority):
            raise ValueError("rpc.mutual needs rpc.certificate, rpc.key and rpc.authority")
        return self

    @property
    def everywhere(self) -> bool:
        """Whether `host` stands for every interface, and so is no address to call."""
        return self.host in ("0.0.0.0", "::")

    def address(self, port: int) -> str:
        return join_address(self.host, port)
