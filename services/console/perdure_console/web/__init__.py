"""The web page and the HTTP API. Both only send what any client could, on behalf of whoever is signed in."""
