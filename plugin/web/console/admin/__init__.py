"""The console's pages for admins, and each user's account page."""

from fastapi import APIRouter

from plugin.web.console.admin import account, models, setup, tokens, users

router = APIRouter()
for _module in (setup, users, tokens, models, account):
    router.include_router(_module.router)
