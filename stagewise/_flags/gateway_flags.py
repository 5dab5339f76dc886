"""The flags of `stagewise gateway`."""

from typing import Annotated

from stagewise._flags.declaration import Topic, bundle, option
from stagewise._flags.shared_flags import DrainTimeout, Host, LogFormat, LogFormatFlag, Port, SslCertfile, SslKeyfile
from stagewise_router.gateway.gateway_settings import GatewaySettings, parse_router_urls


def _build_settings(
    router: Annotated[
        list[str],
        option(
            "router",
            Topic.NETWORK,
            "The URL of each router, of any model. A DNS name may stand for several. "
            "Repeat the flag, or separate them with commas.",
        ),
    ],
    host: Host = GatewaySettings.host,
    port: Port = GatewaySettings.port,
    router_timeout: Annotated[
        float,
        option(
            "router-timeout",
            Topic.RECOVERY,
            "The number of seconds for which a router may be silent before its requests are resumed elsewhere.",
            min=0.5,
            max=1e6,
        ),
    ] = GatewaySettings.router_timeout,
    recovery_timeout: Annotated[
        float,
        option(
            "recovery-timeout",
            Topic.RECOVERY,
            "The number of seconds that requests wait for a router of their model before they get status 503.",
            min=0,
            max=1e6,
        ),
    ] = GatewaySettings.recovery_timeout,
    drain_timeout: DrainTimeout = GatewaySettings.drain_timeout,
    log_format: LogFormatFlag = LogFormat.text,  # Its callback applies it.
    ssl_certfile: SslCertfile = None,
    ssl_keyfile: SslKeyfile = None,
) -> GatewaySettings:
    routers = parse_router_urls(router)
    return GatewaySettings(
        routers, host, port, ssl_certfile, ssl_keyfile, router_timeout, recovery_timeout, drain_timeout
    )


with_gateway_settings = bundle("settings", _build_settings)
