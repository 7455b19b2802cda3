from statecache.cli import main

main()
