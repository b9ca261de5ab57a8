//! The visitor's tokens, or for an admin everyone's.

use axum::{
    Extension,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    auth::users::{AccessRole, NewToken, TokenKind, TokenRequest, TokenView},
    base::{error::ErrorCode, ids::UserName, time::Timestamp},
};

use crate::{
    layout::Page,
    rest::ApiResult,
    session::Visitor,
    ui::{
        components::{card, heading},
        form::WHOLE_FORM,
        format,
        paging::paginate,
        table::{Column, row, table},
    },
};

const PER_PAGE: usize = 50;
const COLUMNS: &[Column] = &[
    Column::text("Token"),
    Column::text("Kind").hide_on_phones(),
    Column::text("User"),
    Column::text("Created").hide_on_phones(),
    Column::text("Expires"),
    Column::text("Action"),
];

fn token_row(token: &TokenView, now: Timestamp) -> Vec<Markup> {
    // REST refuses to revoke the token that the coordinator made for its state directory.
    let can_be_revoked = token.created_by != UserName::scheduler();
    let actions = html! {
        @if token.renewable_until > token.expires_at {
            form method="post" {
                button.small name="renew" value=(token.id) aria-label={ "Renew token " (token.id) } { "Renew" }
            }
        }
        @if can_be_revoked {
            form method="post" {
                button.small.danger name="revoke" value=(token.id) aria-label={ "Revoke token " (token.id) }
                    data-confirm={ "Revoke token " (token.id) "? Whatever uses it stops working." } { "Revoke" }
            }
        }
    };
    row![
        html! { code { (token.id) } @if let Some(note) = &token.note { small { (note) } } },
        token.kind,
        format::or_dash(token.user.as_ref()),
        format::relative(token.created_at, now),
        token.expires_at.map_or(html! { "never" }, |at| format::relative(at, now)),
        actions,
    ]
}

fn new_token_alert(new: &NewToken) -> Markup {
    let advice = match new.view.kind {
        TokenKind::User => "Give it to `remuda login`, or to this portal's login page.".to_owned(),
        TokenKind::Node | TokenKind::LoginHost => "Give it to `sudo remuda join`.".to_owned(),
        TokenKind::Head => "Give it to `sudo remuda join --head`.".to_owned(),
        TokenKind::Monitor => format!("Save it as a NATS `.creds` file, for {}.", new.url),
    };
    html! {
        div.alert.good #new-token role="status" {
            p {
                "Copy it now: it is shown only this once. " (format::prose(&advice))
                @if let Some(at) = new.view.expires_at { " It is valid until " (format::clock(at)) "." }
            }
            pre.command { (new.token.0) }
        }
    }
}

fn create_form(visitor: &Visitor) -> Markup {
    let form = &visitor.form;
    html! {
        form.fields method="post" action="/tokens" {
            @if visitor.user.role == AccessRole::Admin {
                (form.field("kind", "Kind").choices(None, TokenKind::ALL))
                (form.field("user", "For the user").example("you"))
            }
            (form.field("ttl", "Valid for").example("12h").help("One of your own ends no later than this session."))
            (form.field("note", "Note").example("what it is for"))
            div.buttons { button.primary #create { "Create" } }
        }
    }
}

async fn show(visitor: &Visitor, new: Option<NewToken>) -> ApiResult<Page> {
    let form = &visitor.form;
    let mut tokens = visitor.rest.call(routes::list_tokens()).await?;
    tokens.reverse();
    let (shown, pager) = paginate(&tokens, PER_PAGE, "/tokens", &form.only(&["from"]));
    let rows = shown.iter().map(|token| token_row(token, visitor.now));
    let body = html! {
        (heading("Tokens", html! {}))
        @if let Some(new) = &new { (new_token_alert(new)) }
        section.card #tokens { (table(COLUMNS, rows)) (pager) }
        (card("add", "Create a token", html! {}, create_form(visitor)))
    };
    Ok(Page::new("Tokens", body).with_errors_of(form))
}

pub async fn page(Extension(visitor): Extension<Visitor>) -> ApiResult<Page> {
    show(&visitor, None).await
}

/// The field that is most likely the cause when REST refuses `request` with `code`.
fn field_to_blame(request: &TokenRequest, code: ErrorCode) -> &'static str {
    let names_user = request.user.is_some();
    if names_user && code == ErrorCode::NotFound {
        "user"
    } else if request.ttl.is_some() {
        "ttl"
    } else if names_user {
        "user"
    } else {
        WHOLE_FORM
    }
}

/// Returns the new token, or `None` after it has added an error to the form.
async fn create(Visitor { rest, form, .. }: &mut Visitor) -> Option<NewToken> {
    let request = TokenRequest {
        kind: form.parse("kind").unwrap_or(TokenKind::User),
        user: form.parse("user"),
        ttl: form.parse("ttl"),
        note: form.value("note"),
    };
    if form.has_errors() {
        return None;
    }
    match rest.call(routes::create_token(&request)).await {
        Ok(new) => Some(new),
        Err(error) => form.check(field_to_blame(&request, error.code()), Err(error)),
    }
}

pub async fn act(Extension(mut visitor): Extension<Visitor>) -> Response {
    if let Some(id) = visitor.form.value("renew") {
        let renewed = visitor.rest.execute(routes::renew_token(&id)).await;
        return match visitor.form.check(WHOLE_FORM, renewed) {
            Some(()) => visitor.redirect("/tokens", &format!("Token {id} is renewed")),
            None => show(&visitor, None).await.into_response(),
        };
    }
    let Some(id) = visitor.form.value("revoke") else {
        // There is no redirect, because the secret would have to travel in a cookie.
        let new = create(&mut visitor).await;
        return show(&visitor, new).await.into_response();
    };
    let revoked = visitor.rest.execute(routes::revoke_token(&id)).await;
    match visitor.form.check(WHOLE_FORM, revoked) {
        Some(()) => visitor.redirect("/tokens", &format!("Token {id} is revoked")),
        None => show(&visitor, None).await.into_response(),
    }
}
