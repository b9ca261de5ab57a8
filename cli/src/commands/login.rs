//! `login` and `logout`.

use std::{fs, time::SystemTime};

use remuda_client::{
    Client, Error,
    files::{directory_of, if_present, private_directory},
    routes, verify_server,
};
use remuda_common::{auth::users::TokenKind, base::error::UserError};

use crate::{client::login, output};

/// Checks a token with its cluster, and saves it as this user's login.
pub async fn login(token: Option<&str>) -> anyhow::Result<()> {
    let token = login::read_token(token)?;
    let file = login::user_file().ok_or_else(|| {
        UserError::new("there is no home directory").hint("name a file in REMUDA_CONFIG")
    })?;
    if token.kind != TokenKind::User {
        return Err(UserError::new("that token is for `remuda join`")
            .hint("`remuda token create --user` makes one to log in with")
            .into());
    }
    let (endpoint, server) = verify_server(&token).await?;
    let client = Client::new(endpoint)?;
    let status = client.call(routes::status()).await;
    if let Err(Error::Unreachable(_)) = status {
        // The server has just answered, so a wrong clock may be what fails its certificate.
        server.check_clock(SystemTime::now().into())?;
    }
    let status = status?;

    private_directory(directory_of(&file))?;
    login::save(&file, &client.current_endpoint())?;
    output::note(format_args!(
        "you are {} ({}) at {}; the login is in {}",
        status.user,
        status.role,
        client.endpoint().url,
        file.display()
    ));
    Ok(())
}

pub fn logout() -> anyhow::Result<()> {
    let was_removed = match login::user_file() {
        Some(file) => if_present(fs::remove_file(file))?.is_some(),
        None => false,
    };
    output::note(if was_removed {
        "the login is forgotten; `remuda token revoke` ends its token everywhere"
    } else {
        "you have no login here"
    });
    Ok(())
}
