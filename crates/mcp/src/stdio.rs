//! The transport for a client that started this process.

use anyhow::{Context, Result};
use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use rmcp::transport::async_rw::AsyncRwTransport;
use tokio::io::{stdin, stdout};
use warren_client::Client;

use crate::api::Api;
use crate::server::Server;
use crate::{MESSAGE_BYTES, Prepare, Scope};

/// Serves until standard input ends.
pub async fn serve_stdio(client: Client, prepare: Prepare, scope: Scope) -> Result<()> {
    let transport =
        AsyncRwTransport::new_server(stdin(), stdout()).with_max_line_length(MESSAGE_BYTES);
    match Server::new(Api { client, prepare: Some(prepare) }, scope).serve(transport).await {
        Ok(serving) => Ok(serving.waiting().await.map(drop)?),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(error).context("the client did not begin as MCP asks"),
    }
}
