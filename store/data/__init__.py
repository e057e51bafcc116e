"""The user's tables. Rows are handed out only here, so the seal is enforced here."""
