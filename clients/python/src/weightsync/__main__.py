from weightsync_daemon import main

main()
