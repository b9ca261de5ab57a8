//! `login` and `logout`.

use std::time::SystemTime;

use remuda_client::{
    Error,
    files::{directory_of, if_present, private_directory},
    meet,
};
use remuda_common::{api::status::Status, auth::users::TokenKind, base::error::UserError};

use crate::{
    client::{
        Client,
        login::{self, read},
    },
    output,
};

pub async fn login(stated: Option<&str>) -> anyhow::Result<()> {
    let token = read(stated)?;
    let file = login::own_file();
    let file = file.ok_or_else(|| {
        UserError::new("there is no home folder").hint("name a file in REMUDA_CONFIG")
    })?;
    if token.kind != TokenKind::User {
        return Err(UserError::new("that token is for `remuda join`")
            .hint("`remuda token create --user` makes one to log in with")
            .into());
    }
    let (link, head) = meet(&token).await?;
    let client = Client::new(link)?;
    let status: Status = match client.call(client.get("status")).await {
        Err(error @ Error::Unreachable(_)) => {
            return Err(head
                .check_clock(SystemTime::now().into())
                .err()
                .map_or(error.into(), Into::into));
        }
        other => other?,
    };
    private_directory(directory_of(&file))?;
    login::save(&file, &client.current_link())?;
    output::note(format_args!(
        "you are {} ({}) at {}; the login is in {}",
        status.user,
        status.role,
        client.link.url,
        file.display()
    ));
    Ok(())
}

pub fn logout() -> anyhow::Result<()> {
    let removed =
        login::own_file().map(|file| if_present(std::fs::remove_file(file))).transpose()?.flatten();
    output::note(removed.map_or(
        "you have no login here",
        |()| "the login is forgotten; `remuda token revoke` ends its token everywhere",
    ));
    Ok(())
}
