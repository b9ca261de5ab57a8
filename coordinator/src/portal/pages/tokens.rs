//! One's own tokens or, for an admin, all.

use axum::{
    Extension,
    http::Method,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use remuda_common::{
    auth::users::{AccessRole, NewToken, TokenKind, TokenRequest, TokenView},
    base::{ids::UserName, time::Timestamp},
};

use crate::portal::{
    Answer, Page, Visit, Visitor,
    form::WHOLE,
    parts::{self, card, row},
};

const PER_PAGE: usize = 50;

fn line(token: &TokenView, now: Timestamp) -> Vec<Markup> {
    let revoke = html! {
        @if token.created_by != UserName::scheduler() {
            form method="post" {
                button.small.danger name="revoke" value=(token.id) aria-label={ "Revoke token " (token.id) }
                    data-confirm={ "Revoke token " (token.id) "? Whatever uses it stops working." } { "Revoke" }
            }
        }
    };
    row![
        html! { code { (token.id) } @if let Some(note) = &token.note { small { (note) } } },
        token.kind,
        parts::or_dash(token.user.as_ref()),
        parts::relative(token.created_at, now),
        token.expires_at.map_or(html! { "never" }, |at| parts::relative(at, now)),
        revoke,
    ]
}

fn secret(new: &NewToken) -> Markup {
    let advice = match new.view.kind {
        TokenKind::User => "Give it to `remuda login`, or to this portal's login page.".to_owned(),
        TokenKind::Node | TokenKind::LoginHost => "Give it to `sudo remuda join`.".to_owned(),
        TokenKind::Head => "Give it to `sudo remuda join --head`.".to_owned(),
        TokenKind::Monitor => format!("Save it as a NATS `.creds` file, for {}.", new.url),
    };
    html! {
        div.alert.good #new-token role="status" {
            p { "Copy it now: it is shown only this once. " (parts::prose(&advice)) @if let Some(at) = new.view.expires_at { " It is valid until " (parts::clock(at)) "." } }
            pre.command { (new.token.0) }
        }
    }
}

async fn show(visitor: &Visitor, new: Option<NewToken>) -> Answer {
    let form = &visitor.form;
    let mut tokens = visitor.api.get::<Vec<TokenView>>("tokens").await?;
    tokens.reverse();
    let (shown, pager) = parts::page_of(&tokens, PER_PAGE, "/tokens", &form.only(&["from"]));
    let rows = shown.iter().map(|token| line(token, visitor.now));
    let create = html! {
        form.fields method="post" action="/tokens" {
            @if visitor.user.role == AccessRole::Admin {
                (form.field("kind", "Kind").choices(None, TokenKind::ALL))
                (form.field("user", "For the user").example("you"))
            }
            (form.field("ttl", "Valid for").example("12h").help("One of your own ends no later than this session."))
            (form.field("note", "Note").example("what it is for"))
            div.buttons { button.primary #create { "Create" } }
        }
    };
    let body = html! {
        (parts::heading("Tokens", html! {}))
        @if let Some(new) = &new { (secret(new)) }
        section.card #tokens {
            (parts::table(&["Token", "Kind?", "User", "Created?", "Expires", "Action"], rows)) (pager)
        }
        (card("add", "Create a token", html! {}, create))
    };
    Ok(Page::new("Tokens", body).with(form))
}

pub async fn page(Extension(visitor): Visit) -> Answer {
    show(&visitor, None).await
}

async fn create(Visitor { api, form, .. }: &mut Visitor) -> Option<NewToken> {
    let request = TokenRequest {
        kind: form.read("kind").unwrap_or(TokenKind::User),
        user: form.read("user"),
        ttl: form.read("ttl"),
        note: form.stated("note"),
    };
    form.if_sound()?;
    let made = api.post("tokens", &request).await;
    let is_named =
        |user: &UserName| made.as_ref().is_err_and(|it| it.1.message.contains(user.as_str()));
    let field = match request.ttl.is_none() || request.user.as_ref().is_some_and(is_named) {
        true if request.user.is_some() => "user",
        true => WHOLE,
        false => "ttl",
    };
    form.check(field, made)
}

pub async fn act(Extension(mut visitor): Visit) -> Response {
    let Some(id) = visitor.form.stated("revoke") else {
        let new = create(&mut visitor).await;
        return show(&visitor, new).await.into_response();
    };
    let path = format!("tokens/{}", utf8_percent_encode(&id, NON_ALPHANUMERIC));
    let revoked = visitor.api.change(Method::DELETE, &path, &()).await;
    match visitor.form.check(WHOLE, revoked) {
        Some(()) => visitor.done("/tokens", &format!("Token {id} is revoked")),
        None => show(&visitor, None).await.into_response(),
    }
}
