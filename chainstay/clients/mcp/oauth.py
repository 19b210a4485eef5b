"""OAuth for a connection, on the SDK's support. Only `login` involves a browser."""

import shlex
from collections.abc import Callable
from pathlib import Path

import anyio.to_thread
from mcp.client.oauth import (
    AssertionProvider,
    AuthContext,
    AuthorizationRequiredError,
    Challenge,
    OAuthApp,
    OAuthError,
    OAuthUnavailableError,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StepContext,
    StoreKey,
    UserAuth,
    authorize_in_browser,
    client_credentials,
)

from chainstay.clients.mcp.endpoint import Endpoint, OAuthSettings
from chainstay.clients.mcp.logins import Logins, Steps
from chainstay.errors import ChainstayError, LoginNeededError, NotRunError

# The SDK's own advice for these names its Python arguments.
_REMEDIES = {
    "issuer_not_listed": "It does not list the authorization server that `oauth.client_id` was first used with. "
    "If you trust the one that it lists now, set `oauth.issuer`",
    "insecure_server_url": "Tokens are sent only over https:// or to this machine. Change its `url`",
    "resource_mismatch": "Its OAuth metadata describes a different server. Check its `url`",
}


async def login(endpoint: Endpoint, home: Path, show_url: Callable[[str], None]) -> None:
    """Log in and store the result. `show_url` runs in a thread, and is not needed for client credentials."""
    if endpoint.url is None:
        raise ChainstayError("auth", f"{endpoint} is a stdio server, which takes its credentials in `env`.")
    await Credentials(endpoint, home, lambda _: None).login(show_url)


class Credentials:
    """The OAuth side of one endpoint. The login is bound to its URL, whatever its name."""

    def __init__(self, endpoint: Endpoint, home: Path, on_secret: Callable[[str], None]) -> None:
        self._endpoint = endpoint
        self._url = endpoint.url or ""
        self._oauth = endpoint.oauth or OAuthSettings()
        self._logins = Logins(home, on_secret)
        self._challenge_key = StoreKey(kind="challenge", id=self._url)
        self._settings: ServerSettings | None = None
        self._auth: UserAuth | None = None

    async def find(self) -> UserAuth | None:
        """What signs the endpoint's requests, if it uses OAuth. It reads the store each time, so sees a new login."""
        if self._endpoint.oauth:
            return self._user()
        if self._endpoint.has_authorization or not self._logins.directory.exists():
            return None
        return self._user() if await self._user().get_tokens() else None

    async def login(self, show_url: Callable[[str], None]) -> None:
        async def show(url: str) -> None:
            await anyio.to_thread.run_sync(show_url, url, abandon_on_cancel=True)

        try:
            if self._oauth.grant == "client_credentials":
                await self._user().refresh()
                return
            noted = await self._logins.get(self._challenge_key)
            challenge = Challenge.model_validate_json(noted) if noted else None
            await authorize_in_browser(self._user(), challenge, open_url=show)
            await self._logins.put(self._challenge_key, None)
        except OAuthError as error:
            raise await self.explain(error) from None

    async def explain(self, error: OAuthError) -> ChainstayError:
        endpoint, cause = self._endpoint, _REMEDIES.get(error.reason, str(error)).rstrip(".")
        if isinstance(error, AuthorizationRequiredError):
            if error.challenge:  # It names the scopes that the next login has to ask for.
                await self._logins.put(self._challenge_key, error.challenge.model_dump_json())
            command = f"chainstay login {shlex.quote(endpoint.name)}"
            return LoginNeededError(f"{endpoint} needs a login. {cause}. Run `{command}`.")
        if isinstance(error, PreRegistrationRequiredError):
            return ChainstayError(
                "auth",
                f"{endpoint} does not let clients register themselves. Register one at {error.issuer} with the "
                "redirect address http://127.0.0.1:PORT/callback, then set `oauth.client_id`, `oauth.redirect_port` "
                "and, if you are given one, `oauth.client_secret`.",
            )
        message = f"OAuth failed for {endpoint}. {cause}."
        if isinstance(error, OAuthUnavailableError):
            return NotRunError("connection", message, retry_after=error.retry_after)
        return ChainstayError("auth", message)

    def _user(self) -> UserAuth:
        if self._auth is None:
            try:
                app = OAuthApp(
                    "Chainstay",
                    store=self._logins,
                    client_metadata_url=self._oauth.client_metadata_url,
                    server_settings=self._server_settings,
                    steps=Steps(self._logins),
                )
            except ValueError as error:
                raise OAuthError(f"Its `oauth` settings are wrong: {error}") from None
            self._auth = app.auth(self._url, user_id="local")
        return self._auth

    async def _server_settings(self, _: AuthContext) -> ServerSettings:
        if self._settings is None:
            oauth, unattended = self._oauth, self._oauth.grant == "client_credentials"
            if unattended and not (oauth.client_id and (oauth.client_secret or oauth.private_key)):
                raise OAuthError("Client credentials need `oauth.client_id`, and `client_secret` or `private_key`")
            # Where the authorization server is not fixed, the path tells which one a code came from.
            fixed = bool(oauth.client_id or oauth.issuer)
            path = "callback" if fixed else "{issuer_hash}/callback"
            try:
                self._settings = ServerSettings(
                    client=await self._client(oauth.client_id) if oauth.client_id else None,
                    issuer=oauth.issuer,
                    grant=client_credentials if unattended else None,
                    scopes=oauth.scopes if oauth.scopes or unattended else None,
                    redirect_uri=f"http://127.0.0.1:{oauth.redirect_port or 0}/{path}",
                    allow_fixed_redirect_uri=fixed,
                )
            except ValueError as error:
                raise OAuthError(f"Its `oauth` settings are wrong: {error}") from None
        return self._settings

    async def _client(self, client_id: str) -> RegisteredClient:
        oauth = self._oauth
        return RegisteredClient(
            issuer=oauth.issuer or await self._first_issuer(client_id),
            client_id=client_id,
            client_secret=oauth.client_secret,
            assertion_provider=_signer(client_id, oauth.private_key) if oauth.private_key else None,
        )

    async def _first_issuer(self, client_id: str) -> str:
        """Remembered, so that the server cannot later send the client's secret somewhere else."""
        key = StoreKey(kind="issuer", id=f"{client_id} {self._url}")
        issuer = await self._logins.get(key)
        if issuer is None:
            found = await Steps(self._logins).discover(StepContext(server_url=self._url))
            issuer = found.authorization_server.issuer
            await self._logins.put(key, issuer)
        return issuer


def _signer(client_id: str, private_key: str) -> AssertionProvider:
    from cryptography.hazmat.primitives.asymmetric import ec, rsa
    from cryptography.hazmat.primitives.serialization import load_pem_private_key
    from mcp.client.auth.extensions.client_credentials import SignedJWTParameters

    try:
        key = load_pem_private_key(private_key.encode(), None)
    except (ValueError, TypeError):
        raise OAuthError("`oauth.private_key` must be the text of a PEM private key without a password") from None
    if isinstance(key, ec.EllipticCurvePrivateKey):
        algorithm = f"ES{min(key.key_size, 512)}"
    else:
        algorithm = "RS256" if isinstance(key, rsa.RSAPrivateKey) else "EdDSA"
    claims = SignedJWTParameters(
        issuer=client_id, subject=client_id, signing_key=private_key, signing_algorithm=algorithm
    )
    return claims.create_assertion_provider()
