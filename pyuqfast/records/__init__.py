"""Files in and out, the replies of other APIs, and the formats of earlier releases."""
